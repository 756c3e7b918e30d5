// Every rate of one GPU that the forecasts of attention and of a step use. Each follows from times in
// docs/performance.md, for an H100 in bfloat16. The links between GPUs are assumptions, and lie in `Costs`.
#pragma once

#include <algorithm>
#include <cstdint>

namespace deltarelay::parallel {

inline constexpr std::int64_t kTokenBytes = 2;
inline constexpr std::int64_t kFloatBytes = 4;

struct PassSeconds {
  double forward = 0;
  double backward = 0;

  [[nodiscard]] constexpr double both() const { return forward + backward; }
  constexpr PassSeconds operator+(PassSeconds other) const {
    return {forward + other.forward, backward + other.backward};
  }
  constexpr PassSeconds operator*(double factor) const { return {forward * factor, backward * factor}; }
};

namespace rates {

/// From the two figures of a cell in the tables.
constexpr PassSeconds measured(double forward_ms, double both_ms) {
  return {forward_ms / 1e3, (both_ms - forward_ms) / 1e3};
}

/// The convolution moves five tensors of 32,768 x 8,192 in 0.40 + 0.59 ms.
inline constexpr double kBytesPerSecond = 5.0 * 32'768 * 8'192 * kTokenBytes / 0.99e-3;

// Four layers of Qwen3.5-9B, with `low_memory` and Liger.
/// A token has 12.62 GFLOP of products, which take 2,320 ms at 131,072 tokens.
inline constexpr double kFlopPerSecond = 131'072 * 12.62e9 / 2.320;
/// Of the step's 23,434 ms at 524,288 tokens, what these rates give the products, attention, the mixers and the loss
/// leaves 1,268. A token's products have 178,368 outputs, and 161,984 again when they are repeated. A backward counts
/// as two forwards.
inline constexpr PassSeconds kElementwisePerOutput = PassSeconds{1, 2} * (1.268 / 524'288 / (3 * 178'368 + 161'984));

/// Of the pairs that a mask shows, for one head. Beyond those, each query of a segment costs as much as some more
/// keys: the numbers with which `long-128` and `windowed` (0.461 / 2.24) have one rate.
constexpr PassSeconds attention_pairs(double area, double queries) {
  return {area + 363 * queries, area + 888 * queries};
}

/// Under a long load the GPU lowers its clock. `million` takes this much longer than `long-256` would have it.
inline constexpr double kSustained = 1.175;

/// Of one head, at the sizes to which Hopper's kernels pad. Size 64 has not been timed, and counts as half of 128.
constexpr PassSeconds attention(int key_dim, int value_dim, double area, double queries) {
  const int size = std::max(key_dim, value_dim);
  PassSeconds head = measured(2.69, 11.19) * (1.0 / 16);                               // `long-256`
  if (key_dim <= 192 && value_dim <= 128) head = measured(3.60, 16.31) * (1.0 / 32);   // `latent`
  if (size <= 128) head = measured(2.91, 11.50) * (size <= 64 ? 1.0 / 64 : 1.0 / 32);  // `long-128`
  const PassSeconds timed = attention_pairs(16'384.0 * 16'385 / 2, 16'384);
  const PassSeconds pairs = attention_pairs(area, queries);
  return PassSeconds{head.forward * pairs.forward / timed.forward, head.backward * pairs.backward / timed.backward} *
         kSustained;
}

/// Of one token and value head. Hopper's kernels take V in parts of 128, each at the rate of `gdn-long`, or of
/// `kda-long` on `steep` inputs, as gates without a lower bound give them. 64 x 64 has rates of its own.
/// The general kernels' time follows K + V, from GDN's 30 heads of 96 x 192 and KDA's 32 of 64 x 64 on them.
constexpr PassSeconds recurrence(bool is_kda, int key_dim, int value_dim) {
  const bool on_hopper = key_dim >= 64 && key_dim <= 128 && value_dim >= 64 && key_dim % 16 == 0 && value_dim % 16 == 0;
  const int parts = (value_dim + 127) / 128;
  const PassSeconds hopper = (is_kda ? measured(1.17, 4.00) : measured(0.54, 1.93)) * parts;
  const PassSeconds narrow = is_kda ? measured(0.69, 2.09) : measured(0.32, 1.03);
  if (key_dim == 64 && value_dim == 64) return narrow * (1.0 / 32 / 32'768);
  const PassSeconds general = is_kda ? measured(1.08, 3.96) * (1.0 / 128) : measured(1.56, 5.96) * (32.0 / 30 / 288);
  return (on_hopper ? hopper : general * (key_dim + value_dim)) * (1.0 / 32 / 32'768);
}

// Sparse attention, from `qwen4` on scattered choices. Its time is that of gathering rows.
/// Of a query and a group, for each value of the indexer's q. At 1,048,576 tokens a query scores 131,072 groups.
inline constexpr double kSelection = 2.75e-6 / 131'072 / (16 * 256);
/// The next are of a query and a token that it sees, for each value of that token's k and v.
inline constexpr double kSparseValues = 2'052.0 * 2 * 512;
/// The forward, and likewise the gradient of q, for each 16 heads of a key head.
inline constexpr double kSparseQueries = 0.77e-6 / kSparseValues;
/// The gradients of k and v, where 8 heads of a key head gather their rows for each group of 4 keys.
inline constexpr double kSparseKeys = (3.29e-6 - 0.77e-6) / kSparseValues / (8.0 / 4);
/// At 262,144 tokens. Only its sum has been timed, of which a quarter counts as the forward.
inline constexpr PassSeconds kSparseLoss = PassSeconds{0.25, 0.75} * (2.96e-6 / kSparseValues);

/// What the summaries add to the recurrence, with `--as-rank 3/8`.
constexpr double summaries_share(bool is_kda) { return is_kda ? 0.04 : 0.10; }

}  // namespace rates
}  // namespace deltarelay::parallel
