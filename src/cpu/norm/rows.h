// The gated norm's arithmetic on one row, once for each instruction set.
#pragma once

#include "cpu/strided_row.h"

namespace deltarelay::cpu::norm {

/// Arrays of floats have a row's size, padded with zeros to whole vectors.
struct RowInputs {
  StridedRow x;
  StridedRow gate;
  const float* weight;
  float eps;
  bool silu;
};

struct RowKernels {
  void (*widen)(float* destination, const StridedRow& source);
  void (*forward)(const RowInputs& inputs, StridedRow output);
  /// Adds the weight's gradient to `share`, unless that is null.
  void (*backward)(const RowInputs& inputs, StridedRow grad_output, StridedRow grad_x, StridedRow grad_gate,
                   float* share);
  /// The sum of `count` arrays that lie `stride` apart.
  void (*sum_shares)(const StridedRow& sum, const float* shares, std::int64_t count, std::int64_t stride);
};

}  // namespace deltarelay::cpu::norm
