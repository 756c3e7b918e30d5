#include "parallel/forecast_attention.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "parallel/forecast_checks.h"
#include "parallel/forecast_clock.h"
#include "parallel/forecast_rates.h"

namespace deltarelay::parallel {
namespace {

/// Rows that a worker takes from another rank.
struct Fetch {
  int holder = 0;
  int worker = 0;
  std::int64_t rows = 0;
};

void add_fetches(std::vector<Fetch>& fetches, const Route& route, int worker) {
  for (const Parcel& parcel : route.working) {
    if (parcel.peer != worker) fetches.push_back({parcel.peer, worker, total_size(parcel.rows)});
  }
}

std::int64_t fetched_rows(const std::vector<Fetch>& fetches) {
  std::int64_t rows = 0;
  for (const Fetch& fetch : fetches) rows += fetch.rows;
  return rows;
}

/// What one rank computes in one round.
struct RoundLoad {
  std::int64_t area = 0;
  std::int64_t queries = 0;  ///< Counted in each segment.
  std::int64_t merged_queries = 0;
  std::int64_t keys = 0;

  void add(const AttentionLaunch& launch, bool is_merged) {
    for (const AttentionSegment& segment : launch.segments) {
      area += area_of(segment);
      queries += segment.queries;
    }
    merged_queries += is_merged ? launch.queries.size() : 0;
  }
};

/// The sizes in all ranks' plans.
struct AttentionLoads {
  struct Round {
    std::vector<Fetch> keys;
    std::vector<RoundLoad> by_rank;
  };

  std::vector<Fetch> queries;
  std::vector<Round> rounds;
  std::int64_t working_keys = 0;  ///< The most that a rank has at once.
  bool starts_locally = false;

  AttentionLoads(const AttentionPlanner& planner, int ranks) : rounds(1, {.by_rank = std::vector<RoundLoad>(ranks)}) {
    for (int rank = 0; rank < ranks; ++rank) {
      const AttentionPlan plan = planner.plan(rank);
      add_fetches(queries, plan.queries, rank);
      starts_locally = starts_locally || plan.starts_locally;
      rounds[0].by_rank[rank].add(plan.in_place, false);
      rounds[0].by_rank[rank].keys = plan.in_place.queries.size();
      bool is_merged = false;
      std::array<std::int64_t, 2> slots{};
      for (std::size_t index = 0; index < plan.rounds.size(); ++index) {
        if (index == rounds.size()) rounds.push_back({.by_rank = std::vector<RoundLoad>(ranks)});
        add_fetches(rounds[index].keys, plan.rounds[index].keys, rank);
        RoundLoad& load = rounds[index].by_rank[rank];
        for (const AttentionLaunch& launch : plan.rounds[index].forward)
          load.add(launch, std::exchange(is_merged, true));
        load.keys += plan.rounds[index].keys.working_rows;
        slots[index % 2] = std::max(slots[index % 2], plan.rounds[index].keys.working_rows);
      }
      working_keys = std::max(working_keys, slots[0] + slots[1]);
    }
  }
};

/// One rank's share of a layer's heads.
struct HeadShare {
  const AttentionLayer& layer;
  std::int64_t heads;
  std::int64_t key_heads = heads / std::gcd(heads, layer.heads / layer.key_heads);
  std::int64_t expanded_width = key_heads * (layer.key_dim + layer.value_dim);
  std::int64_t key_width =
      layer.latent ? std::int64_t{layer.latent->rank} + layer.latent->shared_dim : expanded_width;  ///< As sent.
  std::int64_t query_bytes = heads * layer.key_dim * kTokenBytes;
  std::int64_t output_bytes = heads * layer.value_dim * kTokenBytes;
  std::int64_t result_bytes = output_bytes + heads * 2 * kFloatBytes;  ///< With the statistics.

  /// A backward fetches the result and its gradient with a query.
  [[nodiscard]] std::int64_t bytes_to_worker(bool backward) const {
    return query_bytes + (backward ? result_bytes + output_bytes : 0);
  }
  [[nodiscard]] std::int64_t bytes_to_holder(bool backward) const { return backward ? query_bytes : result_bytes; }

  [[nodiscard]] PassSeconds seconds(const RoundLoad& load, bool is_first) const {
    const PassSeconds kernels = rates::attention(layer.key_dim, layer.value_dim, load.area, load.queries) * heads;
    // A sum in float32 reads two values and writes one: of outputs in a forward, and of keys' gradients in a backward.
    const PassSeconds sums{1.0 * load.merged_queries * heads * layer.value_dim,
                           is_first ? 0.0 : 1.0 * load.keys * key_width};
    return kernels + sums * (3 * kFloatBytes / rates::kBytesPerSecond) + expansion() * load.keys;
  }

  [[nodiscard]] PassSeconds expansion() const {
    if (!layer.latent) return {};
    const double flop = 2.0 * layer.latent->rank * (expanded_width - key_heads * layer.latent->shared_dim);
    return PassSeconds{1, layer.latent->is_frozen ? 2.0 : 3.0} * (flop / rates::kFlopPerSecond);
  }
};

/// In the executor's order: each round runs beside the next one's keys and the last one's gradients.
RankClocks played(const AttentionLoads& loads, const HeadShare& share, bool backward, const Costs& costs) {
  const auto& rounds = loads.rounds;
  const int ranks = static_cast<int>(rounds[0].by_rank.size());
  RankClocks clocks(ranks, costs);
  const auto fetch = [&](const std::vector<Fetch>& fetches, double row_bytes) {
    for (const Fetch& each : fetches) clocks.send(each.holder, each.worker, each.rows * row_bytes);
  };
  const auto give_back = [&](const std::vector<Fetch>& fetches, double row_bytes) {
    for (const Fetch& each : fetches) clocks.send(each.worker, each.holder, each.rows * row_bytes);
  };

  fetch(loads.queries, share.bytes_to_worker(backward));
  fetch(rounds[0].keys, share.key_width * kTokenBytes);
  if (!loads.starts_locally) clocks.exchange();
  for (std::size_t index = 0; index < rounds.size(); ++index) {
    if (index + 1 < rounds.size()) fetch(rounds[index + 1].keys, share.key_width * kTokenBytes);
    if (backward && index > 0) give_back(rounds[index - 1].keys, share.key_width * kFloatBytes);
    for (int rank = 0; rank < ranks; ++rank) {
      const PassSeconds seconds = share.seconds(rounds[index].by_rank[rank], index == 0);
      clocks.work(rank, backward ? seconds.backward : seconds.forward);
    }
    clocks.exchange();
  }
  if (backward) give_back(rounds.back().keys, share.key_width * kFloatBytes);
  give_back(loads.queries, share.bytes_to_holder(backward));
  clocks.exchange();
  return clocks;
}

}  // namespace

AttentionForecast forecast(std::vector<std::int64_t> boundaries, int ranks, const ContextOptions& options,
                           const AttentionLayer& layer, const Costs& costs) {
  const Checker check("plan");
  const Layout layout = layout_of(check, boundaries, ranks, options, costs);
  const Strategy strategy = checked_strategy(check, options, ranks);
  const int degree = strategy.ulysses_degree;
  check_heads(check, layer.heads, "ulysses_degree", degree);
  check_heads(check, layer.heads, "the key heads", layer.key_heads);
  if (layer.latent && layer.latent->shared_dim >= layer.key_dim) {
    check.fail("the shared part of a latent key must be less than its ", layer.key_dim, " values, got ",
               layer.latent->shared_dim);
  }
  const AttentionPlanner planner(layout, degree, strategy.attention_method, layer.window);
  const AttentionMethod automatic = AttentionPlanner(layout, degree, {}, layer.window).method();
  AttentionForecast result{.method = name_of(planner.method()), .is_automatic = planner.method() == automatic};

  const PackedBand band(layout, layer.window);
  std::vector<std::int64_t> group_areas(ranks / degree);
  for (int rank = 0; rank < ranks; ++rank)
    group_areas[rank / degree] += band.area(TokenSet(layout.shards[rank].ranges));
  for (int rank = 0; rank < ranks; ++rank) result.held_areas.push_back(group_areas[rank / degree]);

  const AttentionLoads loads(planner, ranks);
  std::int64_t key_rows = 0;
  result.areas.resize(ranks);
  for (const AttentionLoads::Round& round : loads.rounds) {
    for (int rank = 0; rank < ranks; ++rank) result.areas[rank] += round.by_rank[rank].area;
    result.area_in_step += std::ranges::max(round.by_rank, {}, &RoundLoad::area).area;
    result.rounds += round.keys.empty() ? 0 : 1;
    key_rows += fetched_rows(round.keys);
  }

  const HeadShare share{layer, layer.heads / degree};
  const auto bytes = [&](bool backward) {
    return fetched_rows(loads.queries) * (share.bytes_to_worker(backward) + share.bytes_to_holder(backward)) +
           key_rows * share.key_width * (kTokenBytes + (backward ? kFloatBytes : 0));
  };
  result.forward_bytes = bytes(false);
  result.backward_bytes = bytes(true);
  result.key_bytes = loads.working_keys * share.expanded_width * kTokenBytes;

  const RankClocks forward = played(loads, share, false, costs);
  const RankClocks backward = played(loads, share, true, costs);
  result.forward_seconds = forward.seconds();
  result.backward_seconds = backward.seconds();
  result.waiting_seconds = forward.waiting_seconds() + backward.waiting_seconds();
  return result;
}

}  // namespace deltarelay::parallel
