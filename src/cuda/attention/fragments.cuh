// In both kernel families, a warp's 16 rows of scores or results lie in registers as a row of blocks.
#pragma once

#include <limits>

#include "cuda/attention/arguments.h"
#include "cuda/device/block.cuh"

namespace deltarelay::cuda::attention {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class E>
DELTARELAY_DEVICE E* row_of(const Rows& rows, int64_t token, int head) {
  return static_cast<E*>(rows.data) + token * rows.token_stride + head * rows.head_stride;
}

/// Calls `visit(b, e)` for each element of a row of blocks.
template <int kBlocks, class Visitor>
DELTARELAY_DEVICE void for_each_element(Visitor visit) {
  DELTARELAY_UNROLL
  for (int b = 0; b < kBlocks; ++b) {
    DELTARELAY_UNROLL
    for (int e = 0; e < 8; ++e) visit(b, e);
  }
}

template <int kBlocks>
DELTARELAY_DEVICE void scale_rows(Block (&blocks)[kBlocks], const RowValues& factors) {
  for_each_element<kBlocks>([&](int b, int e) { blocks[b][e] *= factors[row_half(e)]; });
}

}  // namespace deltarelay::cuda::attention
