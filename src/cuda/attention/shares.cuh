// float32 sums in memory that many blocks add to, kept in the order of a warpgroup's registers.
#pragma once

#include "cuda/attention/arguments.h"
#include "cuda/device/tile.cuh"

namespace deltarelay::cuda::attention {

DELTARELAY_DEVICE float4& vector_of(Share& share, int index) {
  return reinterpret_cast<float4*>(share.values)[index * kWarpgroup + thread_index() % kWarpgroup];
}

/// `strip` points at four blocks.
DELTARELAY_DEVICE void write_share(Share& share, const Block* strip) {
  DELTARELAY_UNROLL
  for (int index = 0; index < 2 * kTileBlocks; ++index) {
    const float* const four = strip[index / 2].x + index % 2 * 4;
    vector_of(share, index) = {four[0], four[1], four[2], four[3]};
  }
}

DELTARELAY_DEVICE void read_share(Strip& strip, Share& share) {
  for_each_block([&](int b) {
    const float4 left = vector_of(share, 2 * b);
    const float4 right = vector_of(share, 2 * b + 1);
    strip[b] = {left.x, left.y, left.z, left.w, right.x, right.y, right.z, right.w};
  });
}

}  // namespace deltarelay::cuda::attention
