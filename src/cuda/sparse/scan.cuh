// Prefix sums over a block, with which its threads compact what they hold, in order.
#pragma once

#include "cuda/device/numbers.cuh"

namespace deltarelay::cuda::sparse {

inline constexpr int kScanThreads = 256;
/// A thread holds so many neighbouring elements, and a block a round of them.
inline constexpr int kHeld = 8;
inline constexpr int kRound = kScanThreads * kHeld;

struct Prefix {
  uint32_t before;  ///< Of the threads before this one.
  uint32_t total;
};

/// Lies in shared memory. Every thread takes part, and each call is a barrier.
struct Scanner {
  uint32_t warps[kScanThreads / kWarp];

  /// 0 must change nothing in `combine`.
  template <class Combine>
  DELTARELAY_DEVICE Prefix scan(uint32_t x, Combine combine) {
    const int lane = lane_index();
    const int warp = thread_index() / kWarp;
    DELTARELAY_UNROLL
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const uint32_t other = __shfl_up_sync(kAllLanes, x, distance);
      if (lane >= distance) x = combine(x, other);
    }
    const uint32_t left = __shfl_up_sync(kAllLanes, x, 1);
    if (lane == kWarp - 1) warps[warp] = x;
    __syncthreads();
    Prefix prefix{lane == 0 ? 0 : left, 0};
    DELTARELAY_UNROLL
    for (int other = 0; other < kScanThreads / kWarp; ++other) {
      if (other < warp) prefix.before = combine(prefix.before, warps[other]);
      prefix.total = combine(prefix.total, warps[other]);
    }
    __syncthreads();
    return prefix;
  }

  DELTARELAY_DEVICE Prefix sum(uint32_t x) {
    return scan(x, [](uint32_t a, uint32_t b) { return a + b; });
  }
};

}  // namespace deltarelay::cuda::sparse
