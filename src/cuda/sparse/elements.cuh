#pragma once

#include <limits>

#include "cuda/device/numbers.cuh"
#include "cuda/sparse/arguments.h"

namespace deltarelay::cuda::sparse {

inline constexpr float kNoScore = -std::numeric_limits<float>::infinity();

DELTARELAY_DEVICE float read(const Elements& tensor, int token, int head = 0, int column = 0) {
  return load_float(tensor.data, tensor.dtype, tensor.offset(token, head, column));
}

DELTARELAY_DEVICE void write(float x, const Elements& tensor, int token, int head = 0, int column = 0) {
  store_float(tensor.data, tensor.dtype, tensor.offset(token, head, column), x);
}

DELTARELAY_DEVICE float weight_of(const Elements& weights, int query, int head) {
  return weights.data == nullptr ? 1 : read(weights, query, head);
}

DELTARELAY_DEVICE float exp_approx(float x) { return exp2_approx(x * kLog2E); }
DELTARELAY_DEVICE float inverse_or_zero(float sum) { return sum == 0 ? 0 : 1 / sum; }

}  // namespace deltarelay::cuda::sparse
