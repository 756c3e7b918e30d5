#include "parallel/forecast_sparse.h"

#include <algorithm>

#include "parallel/forecast_checks.h"
#include "parallel/forecast_clock.h"
#include "parallel/forecast_rates.h"
#include "plan/sparse/sparse_plan.h"

namespace deltarelay::parallel {
namespace {

/// The bytes of one token, to its worker and back, over all rounds.
struct Trip {
  std::int64_t there = 0;
  std::int64_t back = 0;
};

struct SparsePass {
  const char* name;
  std::int64_t reach;
  double pair_seconds;  ///< Of the kernels, for each unit of area.
  Trip query;
  Trip key;
  int separate_heads = 1;           ///< The key heads that can take turns.
  std::int64_t repeated_bytes = 0;  ///< Of a query, in each round.
};

std::vector<SparsePass> passes_of(const SparseLayer& layer) {
  const std::int64_t columns = layer.budget / layer.group_size + (layer.group_size > 1 ? 1 : 0);
  const std::int64_t reach = columns * layer.group_size;
  const std::int64_t indices = columns * element_bytes(DType::int32);
  const std::int64_t q = kTokenBytes * layer.heads * layer.key_dim;
  const std::int64_t output = kTokenBytes * layer.heads * layer.value_dim;
  const std::int64_t statistics = kFloatBytes * layer.heads * 2;
  const std::int64_t k = kTokenBytes * layer.key_heads * layer.key_dim;
  const std::int64_t k_and_v = k + kTokenBytes * layer.key_heads * layer.value_dim;
  const std::int64_t index_k = kTokenBytes * layer.indexer_dim;
  const std::int64_t index_q = index_k * layer.indexer_heads;
  constexpr std::int64_t kWider = kFloatBytes / kTokenBytes;  // The keys' gradients travel in float32.
  constexpr std::int64_t kLoss = 4 * kFloatBytes;             // With its statistics; as much goes into a backward.
  const std::int64_t to_loss = index_q + q + statistics + indices;

  constexpr int kTileRows = 16;
  const int members = layer.heads / layer.key_heads;
  const int tiles = (members + kTileRows - 1) / kTileRows;
  const double values = 1.0 * layer.key_heads * (layer.key_dim + layer.value_dim);
  const double selection = rates::kSelection * layer.indexer_heads * layer.indexer_dim / layer.group_size;
  const double forward = rates::kSparseQueries * values * tiles;
  const double backward = forward + rates::kSparseKeys * values * members / std::min(layer.group_size, kTileRows);
  const PassSeconds loss = rates::kSparseLoss * (values * tiles);
  return {{"selection", kUnbounded, selection, {index_q, indices}, {index_k}},
          {"forward", reach, forward, {q, output + statistics}, {k_and_v}, layer.key_heads, indices},
          {"backward",
           reach,
           backward,
           {q + 2 * output + statistics, q},
           {k_and_v, kWider * k_and_v},
           layer.key_heads,
           indices},
          {"loss forward", reach, loss.forward, {to_loss, kLoss}, {k + index_k}},
          {"loss backward", reach, loss.backward, {to_loss + kLoss, index_q}, {k + index_k, kWider * index_k}}};
}

SparsePassForecast forecast_pass(const Layout& layout, const SparsePass& pass, const Costs& costs) {
  const auto ranks = static_cast<int>(layout.shards.size());
  const SparsePlanner planner(layout, pass.reach);
  SparsePassForecast result{.name = pass.name};
  RankClocks there(ranks, costs);
  RankClocks back(ranks, costs);
  for (int rank = 0; rank < ranks; ++rank) {
    const SparsePlan plan = planner.plan(rank);
    const int rounds = plan.rounds(pass.separate_heads);
    const auto send = [&](const Route& route, Trip trip) {
      for (const Parcel& parcel : route.working) {
        if (parcel.peer == rank) continue;
        const std::int64_t rows = total_size(parcel.rows);
        result.bytes += rows * (trip.there + trip.back);
        there.send(parcel.peer, rank, 1.0 * rows * trip.there / rounds);
        if (trip.back > 0) back.send(rank, parcel.peer, 1.0 * rows * trip.back / rounds);
      }
    };
    send(plan.queries, {pass.query.there + rounds * pass.repeated_bytes, pass.query.back});
    send(plan.keys, pass.key);
    result.held_areas.push_back(planner.held_area(rank));
    result.areas.push_back(planner.area(rank));
    result.rounds = std::max(result.rounds, rounds);
    result.key_bytes = std::max(result.key_bytes, plan.keys.working_rows * (pass.key.there + pass.key.back) / rounds);
  }
  there.exchange();
  back.exchange();
  result.kernel_seconds = pass.pair_seconds * static_cast<double>(std::ranges::max(result.areas));
  result.transfer_seconds = result.rounds * (there.seconds() + back.seconds());
  return result;
}

}  // namespace

std::vector<SparsePassForecast> forecast(std::vector<std::int64_t> boundaries, int ranks, const ContextOptions& options,
                                         const SparseLayer& layer, const Costs& costs) {
  const Checker check("plan");
  const Layout layout = layout_of(check, boundaries, ranks, options, costs);
  check_heads(check, layer.heads, "the key heads", layer.key_heads);
  check.at_most("attention", layer.heads, limits::kHeads, "heads");
  check.at_most("the indexer", layer.indexer_heads, limits::kIndexerHeads, "heads");
  check.at_most("the indexer", layer.indexer_dim, limits::kHeadSize, "values in a head");
  check.at_most("a group", layer.group_size, limits::kKeyGroupSize, "tokens");
  if (layer.group_size < 1 || layer.budget < 1 || layer.budget % layer.group_size != 0) {
    check.fail("the budget must be a positive multiple of a group's ", layer.group_size, " tokens, got ", layer.budget);
  }
  check.at_most("the budget", layer.budget / layer.group_size, limits::kChosenGroups, "groups");
  std::vector<SparsePassForecast> passes;
  for (const SparsePass& pass : passes_of(layer)) passes.push_back(forecast_pass(layout, pass, costs));
  return passes;
}

}  // namespace deltarelay::parallel
