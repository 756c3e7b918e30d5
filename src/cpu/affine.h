// The arithmetic of the tensor kernels, once for each instruction set.
#pragma once

#include <cstdint>

#include "interface/tensor_kernels.h"

namespace deltarelay::cpu::tensor {

struct AffineKernels {
  /// result[row, head] of `TensorKernels::affine`.
  void (*affine)(const AffineParams&, std::int64_t row, std::int64_t head);
};

}  // namespace deltarelay::cpu::tensor
