#include <algorithm>

#include "plan/delta_rule/planners.h"

namespace deltarelay::parallel {
namespace {

/// What the piece at `position` of a chain contributes: the first needs no M, and nobody reads the last.
Extent summary_size(const Chain& chain, std::size_t position) {
  if (position + 1 == chain.size()) return {};
  return position == 0 ? kState : kState + kTransition;
}

/// An all-gather takes the same amount from every rank.
Extent largest_contribution(const std::vector<Chain>& chains, std::size_t ranks) {
  std::vector<Extent> sizes(ranks);
  Extent largest;
  for (const Chain& chain : chains) {
    for (std::size_t position = 0; position < chain.size(); ++position) {
      Extent& size = sizes[chain[position].rank];
      size = size + summary_size(chain, position);
      largest = {std::max(largest.states, size.states), std::max(largest.transitions, size.transitions)};
    }
  }
  return largest;
}

}  // namespace

void plan_allgather(const Layout& layout, PlanBuilder& builder) {
  if (layout.chains.empty()) return;
  std::vector<Chain> chains;
  chains.reserve(layout.chains.size());
  for (const Chain& chain : layout.chains) chains.push_back(builder.oriented(chain));

  const Extent size = largest_contribution(chains, layout.shards.size());
  const Region contribution = builder.take(size);
  const Region gathered = builder.take(std::ssize(layout.shards) * size);
  builder.add(0, AllGather{gathered, contribution});

  std::vector<Extent> filled(layout.shards.size());
  for (const Chain& chain : chains) {
    // Fold no further than this rank's last piece of the chain.
    std::size_t last_held = 0;
    for (std::size_t position = 0; position < chain.size(); ++position) {
      if (builder.holds(chain[position])) last_held = position;
    }

    Region carried;  // The exit state of the piece before.
    for (std::size_t position = 0; position < chain.size(); ++position) {
      const Link link = chain[position];
      if (builder.holds(link) && position > 0) builder.enter(link.piece, carried);
      if (position + 1 == chain.size()) break;

      const Extent index = filled[link.rank];
      filled[link.rank] = index + summary_size(chain, position);
      if (builder.holds(link)) {
        builder.summarize(link.piece, contribution.state(index.states),
                          position > 0 ? std::optional(contribution.transition(index.transitions)) : std::nullopt);
      }
      const Region received{Storage::scratch, gathered.offset + link.rank * size, size};
      const Region state = received.state(index.states);
      if (position > 0 && position < last_held) {
        builder.add(0, Compose{state, received.transition(index.transitions), false, carried, state});
      }
      carried = state;
    }
  }
}

}  // namespace deltarelay::parallel
