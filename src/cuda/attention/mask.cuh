// Hides the pairs of a warp's 16 rows that lie outside their band.
#pragma once

#include "cuda/attention/arguments.h"
#include "cuda/attention/fragments.cuh"

namespace deltarelay::cuda::attention {

/// The blocks of `size` columns in which `rows` rows from `first_row` on need no mask.
DELTARELAY_DEVICE Interval open_blocks(const Band& band, int first_row, int rows, int size) {
  const Interval common = band.common_columns({first_row, first_row + rows});
  if (first_row < 0 || common.empty()) return {};
  const int shift = missing(band.columns, size);
  return {(common.begin + shift + size - 1) / size, (common.end + shift) / size};
}

/// Sets the pairs outside the band to `hidden`, and those of missing rows and columns. `row` is the warp's first.
template <int kBlocks>
DELTARELAY_DEVICE void hide_outside(Block (&pairs)[kBlocks], const Band& band, int row, int first_column,
                                    float hidden) {
  const int origin = first_column + block_column(0);
  int begin[2];
  int end[2];
  DELTARELAY_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int own = row + block_row(2 * half);
    begin[half] = max(own + band.lowest, 0) - origin;
    end[half] = own < 0 ? begin[half] : min(own + band.highest + 1, band.columns) - origin;
  }
  for_each_element<kBlocks>([&](int b, int e) {
    const int column = b * kBlock + e / 4 * 8 + e % 2;
    if (column < begin[row_half(e)] || column >= end[row_half(e)]) pairs[b][e] = hidden;
  });
}

}  // namespace deltarelay::cuda::attention
