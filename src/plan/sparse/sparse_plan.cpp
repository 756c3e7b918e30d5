#include "plan/sparse/sparse_plan.h"

#include <algorithm>
#include <utility>

namespace deltarelay::parallel {

int SparsePlan::rounds(int key_heads) const {
  constexpr std::int64_t kShardsInRound = 2;
  int count = 1;
  while (count < key_heads && (count * kShardsInRound < fetched_shards || key_heads % count != 0)) ++count;
  return count;
}

SparsePlanner::SparsePlanner(const Layout& layout, std::int64_t reach)
    : layout_(layout),
      band_(layout, {.lowest = 1 - reach, .highest = 0}),
      holders_(layout),
      queries_(after_lending(band_, holders_.shards())) {
  for (const TokenSet& queries : queries_) {
    std::vector<Range> keys;
    for (const auto& [tokens, document] : band_.runs_of(queries)) keys.push_back({document.begin, tokens.end});
    keys_.emplace_back(std::move(keys));
  }
}

SparsePlan SparsePlanner::plan(int rank) const {
  const TokenSet& queries = queries_[rank];
  const TokenSet& keys = keys_[rank];
  const std::int64_t largest_shard = std::max<std::int64_t>(largest(holders_.shards()), 1);
  SparsePlan plan{.tokens_in_place = holders_.decode_tokens(),
                  .queries = holders_.route_into(queries),
                  .keys = holders_.route_into(keys),
                  .fetched_shards = (largest(keys_) + largest_shard - 1) / largest_shard};
  for (int worker = 0; worker < std::ssize(queries_); ++worker) {
    holders_.add_held(plan.queries, rank, {worker, worker + 1}, queries_[worker]);
    holders_.add_held(plan.keys, rank, {worker, worker + 1}, keys_[worker]);
  }
  for (const auto& [tokens, document] : band_.runs_of(queries)) {
    plan.segments.push_back({.query_begin = queries.rows_of(tokens).begin,
                             .queries = tokens.size(),
                             .key_begin = keys.rows_of({document.begin, tokens.end}).begin,
                             .position = tokens.begin - document.begin});
  }

  const Shard& shard = layout_.shards[rank];
  const bool is_alone = plan.queries.stays_on(rank) && plan.keys.stays_on(rank);
  if (is_alone) plan = {.tokens_in_place = shard.tokens()};
  for (const Piece& piece : shard.pieces) {
    const Range rows = piece.tokens;
    if (rows.size() == 0 || rows.end > plan.tokens_in_place) continue;
    const std::int64_t position = piece.start - band_.document(piece.document).begin;
    plan.in_place.push_back({rows.begin, rows.size(), rows.begin - position, position});
  }
  return plan;
}

}  // namespace deltarelay::parallel
