#include <algorithm>

#include "plan/delta_rule/planners.h"

namespace deltarelay::parallel {
namespace {

/// After every round of a scan, however long its chain.
constexpr int kShiftRound = 64;

/// One round of the scan as a piece sees it. The scan runs over all pieces of a chain but the last.
struct Doubling {
  int round = 0;
  std::optional<int> earlier_rank;  ///< Holds the piece this far before, if there is one.
  std::optional<int> later_rank;
  Region kept_transition;  ///< The piece's M before the round, where it has an earlier piece.
};

/// Leaves the exit state of the piece at `position` in the returned region.
Region scan_forward(const Chain& chain, std::int64_t position, SavedSlots& saved, PlanBuilder& builder,
                    std::vector<Doubling>& doublings) {
  // Before the round at `distance`, a piece's map covers that many pieces. Once it reaches the first, M is dropped.
  const auto size_at = [](std::int64_t at, std::int64_t distance) {
    return at >= distance ? kState + kTransition : kState;
  };
  const std::int64_t scanned = std::ssize(chain) - 1;
  Region map = builder.take(size_at(position, 1));
  builder.add(PlanBuilder::kStart, Summarize{chain[position].piece, map.state(),
                                             position > 0 ? std::optional(map.transition()) : std::nullopt});

  for (std::int64_t distance = 1; distance < scanned; distance *= 2) {
    Doubling doubling{.round = static_cast<int>(doublings.size())};
    const int round = doubling.round;
    if (position + distance < scanned) {
      doubling.later_rank = chain[position + distance].rank;
      builder.send(round, *doubling.later_rank, map);
    }
    if (position >= distance) {
      doubling.earlier_rank = chain[position - distance].rank;
      doubling.kept_transition = saved.take(kTransition);
      const Region received = builder.receive(round, *doubling.earlier_rank, size_at(position - distance, distance));
      const Region result = builder.take(received.size);
      builder.add(round, Copy{doubling.kept_transition, map.transition()});
      builder.add(round, Compose{result.state(), map.transition(), false, received.state(), map.state()});
      if (result.size.transitions > 0) {
        builder.add(round, Compose{result.transition(), map.transition(), false, received.transition()});
      }
      map = result;
    }
    doublings.push_back(doubling);
  }
  return map.state();
}

/// Takes the forward's rounds in reverse, each message going the other way. `adjoint` is updated in place.
void scan_backward(std::vector<Doubling> doublings, Region adjoint, PlanBuilder& builder) {
  std::ranges::reverse(doublings);
  for (const Doubling& doubling : doublings) {
    const int round = kShiftRound - doubling.round;
    if (doubling.earlier_rank) {
      const Region message = builder.take(kState);
      builder.add(round - 1, Compose{message, doubling.kept_transition, true, adjoint});
      builder.send(round, *doubling.earlier_rank, message);
    }
    if (doubling.later_rank) {
      const Region received = builder.receive(round, *doubling.later_rank, kState);
      builder.add(round, Compose{adjoint, std::nullopt, false, received, adjoint});
    }
  }
}

}  // namespace

void plan_recursive_doubling(const Layout& layout, SavedSlots& saved, PlanBuilder& forward, PlanBuilder& backward) {
  for (const Chain& chain : layout.chains) {
    for (std::int64_t position = 0; position < std::ssize(chain); ++position) {
      const Link link = chain[position];
      if (!forward.holds(link)) continue;
      if (position > 0) {
        const int previous_rank = chain[position - 1].rank;
        forward.enter(link.piece, forward.receive(kShiftRound, previous_rank, kState));
        const Region gradient = backward.take(kState);
        backward.add(PlanBuilder::kStart, Summarize{link.piece, gradient});
        backward.send(0, previous_rank, gradient);
      }
      if (position + 1 < std::ssize(chain)) {
        const int next_rank = chain[position + 1].rank;
        std::vector<Doubling> doublings;
        forward.send(kShiftRound, next_rank, scan_forward(chain, position, saved, forward, doublings));
        const Region adjoint = backward.receive(0, next_rank, kState);
        scan_backward(doublings, adjoint, backward);
        backward.enter(link.piece, adjoint);
      }
    }
  }
}

}  // namespace deltarelay::parallel
