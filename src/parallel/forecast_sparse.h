// What every rank's plan for a layer of sparse attention computes and sends. It is no part of the public API.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "deltarelay/context.h"
#include "plan/delta_rule/costs.h"

namespace deltarelay::parallel {

/// In a 16-bit type, with the tail and without weights.
struct SparseLayer {
  int heads = 0;
  int key_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  int indexer_heads = 0;
  int indexer_dim = 0;
  int budget = 0;
  int group_size = 1;
};

/// An area is the pairs of a query and a token that it scores or sees.
struct SparsePassForecast {
  std::string name;
  std::vector<std::int64_t> held_areas;  ///< By rank: of its own queries.
  std::vector<std::int64_t> areas;       ///< By rank: of those that it works on.
  int rounds = 1;
  std::int64_t bytes = 0;       ///< Received, by all ranks together.
  std::int64_t key_bytes = 0;   ///< The keys and their gradients of one round, on the rank with the most.
  double kernel_seconds = 0;    ///< On the busiest rank.
  double transfer_seconds = 0;  ///< Nothing runs beside the transfers.
};

DELTARELAY_API std::vector<SparsePassForecast> forecast(std::vector<std::int64_t> boundaries, int ranks,
                                                        const ContextOptions& options, const SparseLayer& layer,
                                                        const Costs& costs);

}  // namespace deltarelay::parallel
