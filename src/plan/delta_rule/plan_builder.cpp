#include "plan/delta_rule/plan_builder.h"

#include <algorithm>
#include <set>
#include <utility>

namespace deltarelay::parallel {
namespace {

Region append(Storage storage, Extent& used, Extent size) { return {storage, std::exchange(used, used + size), size}; }

/// The states and transitions that some steps read and write.
class Footprint {
 public:
  explicit Footprint(const Exchange& exchange) {
    for (const Transfer& send : exchange.sends) add(read_, send.region);
    for (const Transfer& receive : exchange.receives) add(written_, receive.region);
  }

  /// Whether a step must stay ahead of those. It then becomes one of them.
  bool takes_in(const Region& result, std::initializer_list<std::optional<Region>> sources) {
    const auto is_written = [&](const std::optional<Region>& region) { return region && meets(written_, *region); };
    if (!meets(read_, result) && !is_written(result) && std::ranges::none_of(sources, is_written)) return false;
    add(written_, result);
    for (const std::optional<Region>& source : sources) {
      if (source) add(read_, *source);
    }
    return true;
  }

 private:
  using Place = std::pair<Storage, std::int64_t>;

  static Place place(Storage storage, Extent offset) { return {storage, offset.states + offset.transitions}; }

  static void add(std::set<Place>& places, const Region& region) {
    const Place end = place(region.storage, region.offset + region.size);
    for (Place each = place(region.storage, region.offset); each < end; ++each.second) places.insert(each);
  }

  static bool meets(const std::set<Place>& places, const Region& region) {
    const auto next = places.lower_bound(place(region.storage, region.offset));
    return next != places.end() && *next < place(region.storage, region.offset + region.size);
  }

  std::set<Place> read_;
  std::set<Place> written_;
};

/// Appends an exchange, and moves behind it the copies and compositions from `first` on that it need not wait for.
/// Summaries stay, since later messages wait for them. They write new memory, so any step may pass them.
void append_overlapped(std::vector<Step>& steps, std::size_t first, Exchange exchange) {
  Footprint ahead(exchange);
  std::vector<Step> kept;
  std::vector<Step> moved;
  for (; steps.size() > first && !std::holds_alternative<AllGather>(steps.back()); steps.pop_back()) {
    const Step& step = steps.back();
    bool stays = true;
    if (const auto* copy = std::get_if<Copy>(&step)) {
      stays = ahead.takes_in(copy->result, {copy->source});
    } else if (const auto* compose = std::get_if<Compose>(&step)) {
      stays = ahead.takes_in(compose->result, {compose->matrix, compose->operand, compose->offset});
    }
    (stays ? kept : moved).push_back(step);
  }
  exchange.overlapped_steps = moved.size();
  steps.insert(steps.end(), kept.rbegin(), kept.rend());
  steps.emplace_back(std::move(exchange));
  steps.insert(steps.end(), moved.rbegin(), moved.rend());
}

}  // namespace

Region SavedSlots::take(Extent size) { return append(Storage::saved, used, size); }

Region PlanBuilder::take(Extent size) { return append(Storage::scratch, plan_.scratch, size); }

Chain PlanBuilder::oriented(const Chain& chain) const {
  return direction_ == Direction::forward ? chain : Chain(chain.rbegin(), chain.rend());
}

Region PlanBuilder::receive(int round, int peer, Extent size) {
  const Region region = take(size);
  rounds_[round].exchange.receives.push_back({peer, region});
  return region;
}

void PlanBuilder::summarize(std::int64_t piece, Region state, std::optional<Region> transition) {
  if (direction_ == Direction::backward) {
    add(kStart, Summarize{piece, state});
    if (transition) add(kStart, Copy{*transition, saved_.transitions.at(piece), true});
    return;
  }
  add(kStart, Summarize{piece, state, transition});
  if (transition) {
    const Region kept = saved_.transitions[piece] = saved_.take(kTransition);
    add(kStart, Copy{kept, *transition});
  }
}

Plan PlanBuilder::finish() {
  std::size_t settled = 0;
  for (auto& [number, round] : rounds_) {
    if (!round.exchange.sends.empty() || !round.exchange.receives.empty()) {
      append_overlapped(plan_.steps, settled, std::move(round.exchange));
      settled = plan_.steps.size();
    }
    for (Step& step : round.steps) plan_.steps.push_back(std::move(step));
  }
  return std::move(plan_);
}

}  // namespace deltarelay::parallel
