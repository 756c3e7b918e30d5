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

// Four layers of Qwen3.5-9B at 131,072 tokens, with `low_memory` and Liger.
/// A token has 12.62 GFLOP of products, which take 2,320 ms in all.
inline constexpr double kFlopPerSecond = 131'072 * 12.62e9 / 2.320;
/// Of the step's 3,783 ms, the products, attention's 1,050, and the 60 and 72 that these rates give the mixers and the
/// loss leave 281. A token's products have 178,368 outputs, and 161,984 again when they are repeated. A backward counts
/// as two forwards.
inline constexpr PassSeconds kElementwisePerOutput = PassSeconds{1, 2} * (0.281 / 131'072 / (3 * 178'368 + 161'984));

/// Of the pairs that a mask shows, for one head. Beyond those, each query of a segment costs as much as some more
/// keys: the numbers with which `long-128` and `windowed` (0.51 / 2.28) have one rate.
constexpr PassSeconds attention_pairs(double area, double queries) {
  return {area + 315 * queries, area + 419 * queries};
}

/// Of one head, at the sizes to which Hopper's kernels pad. Size 64 has not been timed, and counts as half of 128.
constexpr PassSeconds attention(int key_dim, int value_dim, double area, double queries) {
  const int size = std::max(key_dim, value_dim);
  PassSeconds head = measured(3.46, 17.16) * (1.0 / 16);  // `long-256`
  if (key_dim <= 192 && value_dim <= 128) head = measured(4.20, 23.3) * (1.0 / 32);
  if (size <= 128) head = measured(3.32, 14.12) * (size <= 64 ? 1.0 / 64 : 1.0 / 32);  // `long-128`
  const PassSeconds timed = attention_pairs(16'384.0 * 16'385 / 2, 16'384);
  const PassSeconds pairs = attention_pairs(area, queries);
  return {head.forward * pairs.forward / timed.forward, head.backward * pairs.backward / timed.backward};
}

/// Of one token and value head: `gdn-long` and `kda-long`. The general kernels' time follows K + V, from GDN's 30 heads
/// of 96 x 192 and KDA's 32 of 64 x 64.
constexpr PassSeconds recurrence(bool is_kda, int key_dim, int value_dim) {
  const PassSeconds hopper = (is_kda ? measured(1.00, 4.15) : measured(0.57, 1.99)) * (1.0 / 32);
  const PassSeconds general =
      is_kda ? measured(1.21, 4.40) * (1.0 / 32 / 128) : measured(1.93, 7.84) * (1.0 / 30 / 288);
  return (key_dim == 128 && value_dim == 128 ? hopper : general * (key_dim + value_dim)) * (1.0 / 32'768);
}

/// What the summaries add to the recurrence, with `--as-rank 3/8`.
constexpr double summaries_share(bool is_kda) { return is_kda ? 0.04 : 0.09; }

}  // namespace rates
}  // namespace deltarelay::parallel
