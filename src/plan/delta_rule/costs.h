// What the steps of a plan cost. The defaults are round figures for nodes of eight H100s on InfiniBand.
#pragma once

#include <cstdint>

#include "plan/delta_rule/plan.h"
#include "plan/delta_rule/planners.h"
#include "plan/layout.h"

namespace deltarelay::parallel {

struct Wire {
  double latency_seconds = 0;
  double bytes_per_second = 0;  ///< For one rank, in each direction.
};

struct Costs {
  int value_heads = 32;
  int key_dim = 128;
  int value_dim = 128;

  int ranks_per_node = 8;
  Wire inside_node{10e-6, 200e9};
  Wire between_nodes{25e-6, 40e9};
  double launch_seconds = 5e-6;
  double flop_per_second = 20e12;
  double copied_bytes_per_second = 1e12;

  /// As one rank of each group of `degree` sees them, where the groups split the heads.
  [[nodiscard]] Costs across_groups(int degree) const;
  [[nodiscard]] std::int64_t bytes(Extent extent) const;
  [[nodiscard]] const Wire& wire(int first_rank, int second_rank) const;
  [[nodiscard]] double copy_seconds(Extent extent) const;
  /// A transition times a state, or times a transition.
  [[nodiscard]] double compose_seconds(Extent result) const;
  [[nodiscard]] double all_gather_seconds(int ranks, Extent contribution) const;
  [[nodiscard]] double all_gather_seconds(int ranks, double part_bytes) const;
};

/// Estimates each method from the layout's longest chain and busiest rank, since every rank must reach the same answer
/// in far less time than it takes to make all ranks' plans.
Method cheapest_method(const Layout& layout, const Costs& costs);

}  // namespace deltarelay::parallel
