#include "plan/delta_rule/costs.h"

#include <algorithm>
#include <bit>
#include <vector>

namespace deltarelay::parallel {
namespace {

double rounds_to_reach(std::int64_t count) { return std::bit_width(static_cast<std::uint64_t>(count - 1)); }

}  // namespace

Costs Costs::across_groups(int degree) const {
  Costs costs = *this;
  costs.value_heads = std::max(1, value_heads / degree);
  costs.ranks_per_node = std::max(1, ranks_per_node / degree);
  return costs;
}

std::int64_t Costs::bytes(Extent extent) const {
  return (extent.states * value_dim + extent.transitions * key_dim) * key_dim * value_heads * 4;
}

const Wire& Costs::wire(int first_rank, int second_rank) const {
  return first_rank / ranks_per_node == second_rank / ranks_per_node ? inside_node : between_nodes;
}

double Costs::copy_seconds(Extent extent) const { return launch_seconds + bytes(extent) / copied_bytes_per_second; }

double Costs::compose_seconds(Extent result) const {
  return launch_seconds + 2.0 * key_dim * bytes(result) / sizeof(float) / flop_per_second;
}

double Costs::all_gather_seconds(int ranks, Extent contribution) const {
  return all_gather_seconds(ranks, static_cast<double>(bytes(contribution)));
}

double Costs::all_gather_seconds(int ranks, double part_bytes) const {
  // The ranks of a node share the work of bringing in the other nodes' parts, and pass them on inside it.
  const double inside = part_bytes * (ranks - 1) / inside_node.bytes_per_second;
  const double between = part_bytes * (ranks - ranks_per_node) / ranks_per_node / between_nodes.bytes_per_second;
  return rounds_to_reach(ranks) * wire(0, ranks - 1).latency_seconds + std::max(inside, between);
}

Method cheapest_method(const Layout& layout, const Costs& costs) {
  const int ranks = static_cast<int>(layout.shards.size());
  const Chain* longest = nullptr;
  bool returns = false;
  std::vector<std::int64_t> chains_from(ranks);  // Those that go on from each rank.
  for (const Chain& chain : layout.chains) {
    if (longest == nullptr || chain.size() > longest->size()) longest = &chain;
    for (std::size_t position = 0; position + 1 < chain.size(); ++position) {
      const bool onwards = chain[position + 1].rank > chain[position].rank;
      chains_from[chain[position].rank] += onwards ? 1 : 0;
      returns = returns || !onwards;
    }
  }
  if (longest == nullptr) return Method::p2p;

  const Chain& chain = *longest;
  const std::int64_t hops = std::ssize(chain) - 1;
  const std::int64_t load = std::ranges::max(chains_from);
  const auto send = [&](const Wire& wire, Extent each) {
    return wire.latency_seconds + costs.bytes(load * each) / wire.bytes_per_second;
  };
  const double compose = load * costs.compose_seconds(kState);
  const Extent summary = hops > 1 ? kState + kTransition : kState;

  // Each time is that of a forward and a backward.
  const double allgather =
      2 * (costs.all_gather_seconds(ranks, (returns ? 2 * load : load) * summary) + (hops - 1) * compose);
  double p2p = 2 * (hops - 1) * compose;
  for (std::int64_t hop = 0; hop < hops; ++hop)
    p2p += 2 * send(costs.wire(chain[hop].rank, chain[hop + 1].rank), kState);
  const Wire& wire = costs.wire(chain.front().rank, chain.back().rank);
  const double round = send(wire, summary) + send(wire, kState) + 3 * compose + 2 * load * costs.copy_seconds(kState);
  const double doubling = rounds_to_reach(hops) * round + 2 * send(wire, kState);

  if (!returns && doubling < std::min(allgather, p2p)) return Method::recursive_doubling;
  return p2p <= allgather ? Method::p2p : Method::allgather;
}

}  // namespace deltarelay::parallel
