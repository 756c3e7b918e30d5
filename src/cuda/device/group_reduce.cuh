#pragma once

#include "cuda/device/numbers.cuh"

namespace deltarelay::cuda {

/// What `group_reduce` takes of the start of shared memory.
struct WarpResults {
  float at[kWarp];
};

/// Combines x over each group of `size` neighbouring threads, a power of two, in a fixed order. Every thread of the
/// block takes part, and gets its group's result.
template <class Combine>
DELTARELAY_DEVICE float group_reduce(float x, int size, Combine combine) {
  DELTARELAY_UNROLL
  for (int bit = 1; bit < kWarp; bit *= 2) {
    if (bit < size) x = combine(x, shuffle_xor(x, bit));
  }
  if (size <= kWarp) return x;
  float* const results = shared_memory<WarpResults>().at;
  if (lane_index() == 0) results[thread_index() / kWarp] = x;
  __syncthreads();
  const float* const own = results + (thread_index() & -size) / kWarp;
  x = own[0];
  DELTARELAY_NO_UNROLL
  for (int warp = 1; warp < size / kWarp; ++warp) x = combine(x, own[warp]);
  __syncthreads();
  return x;
}

DELTARELAY_DEVICE float group_sum(float x, int size) {
  return group_reduce(x, size, [](float a, float b) { return a + b; });
}

}  // namespace deltarelay::cuda
