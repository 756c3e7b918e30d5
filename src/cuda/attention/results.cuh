// Writes a warp's 16 rows of an output or a gradient to their tensor.
#pragma once

#include "cuda/attention/arguments.h"
#include "cuda/attention/fragments.cuh"

namespace deltarelay::cuda::attention {

/// Lane t of a quad gives its word i to lane i, as that lane's word t.
DELTARELAY_DEVICE void transpose_quad(uint32_t (&words)[4]) {
  DELTARELAY_UNROLL
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool upper = (lane_index() & bit) != 0;
    DELTARELAY_UNROLL
    for (int low = 0; low < 4; ++low) {
      if ((low & bit) != 0) continue;
      const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[low | bit], bit);
      words[low] = upper ? received : words[low];
      words[low | bit] = upper ? words[low | bit] : received;
    }
  }
}

/// Writes result `which` from `first_column` on, times `factors`. `row` is the warp's first.
template <class E, int kBlocks>
DELTARELAY_DEVICE void store_result(const PassArguments& pass, int which, const Band& band, int row, int head,
                                    int first_column, const Block (&blocks)[kBlocks], const RowValues& factors) {
  const Rows& rows = pass.results[which];
  const int width = rows.width - first_column;
  DELTARELAY_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int own = row + block_row(2 * half);
    // The pair in the `group`-th eight columns.
    const auto pair = [&](int group) {
      const int e = group % 2 * 4 + 2 * half;
      return float2{blocks[group / 2][e] * factors[half], blocks[group / 2][e + 1] * factors[half]};
    };
    if (kIsFloat<E> || rows.dtype == DType::float32) {
      if (own < 0) continue;
      float* const place = row_of<float>(rows, band.row_begin + own, head) + first_column + block_column(0);
      DELTARELAY_UNROLL
      for (int group = 0; group < 2 * kBlocks; ++group) {
        if (8 * group >= width) break;
        if (pass.accumulate) {
          // No other thread adds here. Unlike a load and a store, these wait for nothing.
          atomicAdd(place + 8 * group, pair(group).x);
          atomicAdd(place + 8 * group + 1, pair(group).y);
        } else {
          *reinterpret_cast<float2*>(place + 8 * group) = pair(group);
        }
      }
    } else if constexpr (!kIsFloat<E>) {
      const int column = lane_index() % 4 * 8;
      E* const place = row_of<E>(rows, band.row_begin + max(own, 0), head) + first_column + column;
      DELTARELAY_UNROLL
      for (int group = 0; group < 2 * kBlocks; group += 4) {
        uint32_t words[4];
        DELTARELAY_UNROLL
        for (int i = 0; i < 4; ++i) words[i] = pack_pair<E>(pair(group + i).x, pair(group + i).y);
        transpose_quad(words);
        if (own >= 0 && 8 * group + column < width) {
          *reinterpret_cast<uint4*>(place + 8 * group) = {words[0], words[1], words[2], words[3]};
        }
      }
    }
  }
}

}  // namespace deltarelay::cuda::attention
