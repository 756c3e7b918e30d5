#include "plan/layout.h"

#include <algorithm>

namespace deltarelay::parallel {

std::vector<std::int64_t> Shard::boundaries() const {
  std::vector<std::int64_t> result{0};
  result.reserve(pieces.size() + 1);
  for (const Piece& piece : pieces) result.push_back(piece.tokens.end);
  return result;
}

std::vector<RowRun> row_runs(const Shard& shard, bool Piece::*flag) {
  std::vector<RowRun> runs;
  for (std::int64_t index = 0; index < std::ssize(shard.pieces); ++index) {
    const Piece& piece = shard.pieces[index];
    if (!(piece.*flag)) continue;
    if (runs.empty() || runs.back().pieces.end != index || runs.back().documents.end != piece.document) {
      runs.push_back({.pieces = {index, index}, .documents = {piece.document, piece.document}});
    }
    ++runs.back().pieces.end;
    ++runs.back().documents.end;
  }
  return runs;
}

std::vector<std::int64_t> even_sizes(std::int64_t tokens, int ranks) {
  std::vector<std::int64_t> sizes(ranks, tokens / ranks);
  for (int rank = 0; rank < tokens % ranks; ++rank) ++sizes[rank];
  return sizes;
}

Layout contiguous_layout(std::span<const std::int64_t> boundaries, std::span<const std::int64_t> shard_sizes) {
  Layout layout{.documents = std::ssize(boundaries) - 1};
  for (const std::int64_t size : shard_sizes) {
    layout.shards.push_back({.ranges = {{layout.tokens, layout.tokens + size}}});
    layout.tokens += size;
  }

  const int last_rank = static_cast<int>(shard_sizes.size()) - 1;
  int rank = 0;
  Chain chain;
  for (std::int64_t document = 0; document < layout.documents; ++document) {
    const Range whole{boundaries[document], boundaries[document + 1]};
    std::int64_t begin = whole.begin;
    chain.clear();
    do {
      while (rank < last_rank && layout.shards[rank].ranges[0].end <= begin) ++rank;
      Shard& shard = layout.shards[rank];
      const Range held = shard.ranges[0];
      const std::int64_t end = std::min(whole.end, held.end);
      chain.push_back({rank, std::ssize(shard.pieces)});
      shard.pieces.push_back({.document = document,
                              .tokens = {begin - held.begin, end - held.begin},
                              .opens = begin == whole.begin,
                              .closes = end == whole.end,
                              .start = begin});
      begin = end;
    } while (begin < whole.end);
    if (chain.size() > 1) layout.chains.push_back(chain);
  }
  return layout;
}

}  // namespace deltarelay::parallel
