// Plays every rank's attention plan against a clock. Like the other forecasts, it is no part of the public API.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "deltarelay/context.h"
#include "interface/attention_kernels.h"
#include "plan/delta_rule/costs.h"

namespace deltarelay::parallel {

/// Keys that travel in a compact form. The rank that uses them expands them by a matrix, once in each pass.
struct LatentSizes {
  int rank = 0;
  int shared_dim = 0;      ///< The part of a key that is the same in all heads, and travels beside the latent.
  bool is_frozen = false;  ///< Whether the matrix needs no gradient.
};

/// A layer of softmax attention, in a 16-bit type.
struct AttentionLayer {
  int heads = 0;
  int key_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  AttentionWindow window;
  std::optional<LatentSizes> latent;
};

inline AttentionWindow causal_window(std::optional<int> earlier_keys) {
  return {.lowest = earlier_keys ? -std::int64_t{*earlier_keys} : -kUnbounded, .highest = 0};
}

/// Areas are the pairs that the mask shows, for one head.
struct AttentionForecast {
  std::string method;
  bool is_automatic = false;
  std::vector<std::int64_t> held_areas;  ///< By rank: of its group's own queries.
  std::vector<std::int64_t> areas;       ///< By rank: of what its plan computes.
  std::int64_t area_in_step = 0;         ///< The sum of each round's largest.
  int rounds = 0;                        ///< Those in which any rank receives keys.
  std::int64_t forward_bytes = 0;        ///< Received, by all ranks together.
  std::int64_t backward_bytes = 0;
  std::int64_t key_bytes = 0;  ///< The keys and values that a forward works on at once, on the rank with the most.
  double forward_seconds = 0;  ///< Until the last rank is done.
  double backward_seconds = 0;
  double waiting_seconds = 0;  ///< What the two take beyond the kernels of the busiest rank.
};

DELTARELAY_API AttentionForecast forecast(std::vector<std::int64_t> boundaries, int ranks,
                                          const ContextOptions& options, const AttentionLayer& layer,
                                          const Costs& costs);

}  // namespace deltarelay::parallel
