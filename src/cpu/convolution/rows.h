// The convolution's arithmetic on rows of channels, once for each instruction set.
#pragma once

#include "deltarelay/tensor.h"

namespace deltarelay::cpu::convolution {

inline constexpr int kStripChannels = 256;
inline constexpr int kWindowChannels = 16;

/// Results are written in whole vectors, so the channels past `count` hold numbers that mean nothing.
struct alignas(64) Row {
  float at[kStripChannels];
};

struct RowKernels {
  void (*widen)(Row& row, const void* source, DType dtype, int count);
  void (*narrow)(void* destination, DType dtype, const Row& row, int count);
  /// Between 3 or 4 rows and contiguous [count, columns] elements. `count` is a multiple of `kWindowChannels`.
  void (*widen_windows)(Row* rows, const void* source, DType dtype, int count, int columns);
  void (*narrow_windows)(void* destination, DType dtype, const Row* const* rows, int count, int columns);
  /// result = start + the sum of weights[i] * rows[i].
  void (*weighted_sum)(Row& result, const Row& start, const Row* weights, Row* const* rows, int terms, int count);
  /// sums[i] += factor * rows[i], and sums[terms] += factor.
  void (*add_products)(Row* sums, const Row& factor, Row* const* rows, int terms, int count);
  void (*add)(Row& sum, const Row& term, int count);
  void (*silu)(Row& row, int count);
  /// gradient *= silu'(preactivation)
  void (*silu_gradient)(Row& gradient, const Row& preactivation, int count);
};

}  // namespace deltarelay::cpu::convolution
