#include "plan/routes.h"

#include <algorithm>
#include <map>
#include <utility>

namespace deltarelay::parallel {

bool Route::stays_on(int rank) const {
  const auto is_own = [&](const Parcel& parcel) { return parcel.peer == rank; };
  return std::ranges::all_of(held, is_own) && std::ranges::all_of(working, is_own);
}

Holders::Holders(const Layout& layout) : decode_tokens_(layout.shards.back().copied_tokens) {
  const TokenSet decodes({Range{0, decode_tokens_}});
  std::vector<std::pair<Range, int>> held;
  for (int rank = 0; rank < std::ssize(layout.shards); ++rank) {
    shards_.push_back(TokenSet(layout.shards[rank].ranges).without(decodes));
    for (const Range& range : shards_.back().ranges()) held.emplace_back(range, rank);
  }
  std::ranges::sort(held, {}, [](const auto& each) { return each.first.begin; });
  for (const auto& [range, rank] : held) {
    held_.push_back(range);
    holders_.push_back(rank);
  }
}

Route Holders::route_into(const TokenSet& working) const {
  std::map<int, std::vector<Range>> rows;
  for (const Range& wanted : working.ranges()) {
    for (const Range& range : touching(held_, wanted)) {
      extend(rows[holders_[&range - held_.data()]], working.rows_of(common(range, wanted)));
    }
  }
  Route route{.working_rows = working.size()};
  for (auto& [holder, ranges] : rows) route.working.push_back({holder, std::move(ranges)});
  return route;
}

void Holders::add_held(Route& route, int rank, Range workers, const TokenSet& working) const {
  const TokenSet own = working.within(shards_[rank]);
  if (own.size() == 0) return;
  std::vector<Range> rows;
  for (const Range& range : own.ranges()) extend(rows, shifted(shards_[rank].rows_of(range), decode_tokens_));
  for (auto worker = static_cast<int>(workers.begin); worker < workers.end; ++worker)
    route.held.push_back({worker, rows});
}

}  // namespace deltarelay::parallel
