#include "parallel/placement.h"

#include <utility>

#include "plan/delta_rule/costs.h"

namespace deltarelay::parallel {
namespace {

void plan(Placement& placement, const Strategy& strategy) {
  const Costs costs = Costs{}.across_groups(strategy.ulysses_degree);
  placement.method = strategy.method ? *strategy.method : cheapest_method(placement.layout, costs);
  placement.plans = make_plans(placement.layout, placement.rank, placement.method, strategy.group_size);
}

}  // namespace

Placement make_placement(std::shared_ptr<Communicator> communicator, Layout layout, const Strategy& strategy) {
  const int rank = communicator->rank();
  const int degree = strategy.ulysses_degree;
  Placement placement{.communicator = std::move(communicator), .rank = rank, .layout = std::move(layout)};
  if (degree == 1) {
    plan(placement, strategy);
    return placement;
  }
  MergedLayout merged = merged_layout(placement.layout, degree);
  const auto first_of_group = merged.moves.begin() + (rank - rank % degree);
  HeadSplit split{.degree = degree,
                  .moves = {first_of_group, first_of_group + degree},
                  .across_groups = {.communicator = placement.communicator,
                                    .rank = rank / degree,
                                    .layout = std::move(merged.layout),
                                    .first_peer = rank % degree,
                                    .peer_step = degree}};
  plan(split.across_groups, strategy);
  placement.method = split.across_groups.method;
  placement.head_split = std::make_shared<const HeadSplit>(std::move(split));
  return placement;
}

}  // namespace deltarelay::parallel
