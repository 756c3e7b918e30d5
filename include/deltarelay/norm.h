// The gated RMS norm over the last dimension, in float32 arithmetic with one rounding:
//
//   output = x * rsqrt(mean(x^2) + eps) * weight * activation(gate)
//
// Calls work as in delta_rule.h. A forward saves nothing: the backward computes the norm again.
#pragma once

#include <cstddef>
#include <cstdint>

#include "deltarelay/export.h"
#include "deltarelay/tensor.h"

namespace deltarelay {

enum class NormActivation : std::uint8_t { silu, sigmoid };

/// Tensors are float32, bfloat16 or float16, with any strides, on the device of x.
struct GatedNormInputs {
  TensorView x;       ///< [..., D]
  TensorView gate;    ///< Of the shape and type of x.
  TensorView weight;  ///< [D], of any of the three types.
  float eps = 1e-6F;
  NormActivation activation = NormActivation::silu;
};

struct GatedNormForward {
  GatedNormInputs inputs;
  TensorView output;  ///< Of the shape and type of x. It may be x itself.
};

/// Gradients are overwritten. All but the weight's have the shape and type of x.
struct GatedNormBackward {
  GatedNormInputs inputs;  ///< As in the forward.
  TensorView grad_output;

  TensorView grad_x;  ///< It may be x itself.
  TensorView grad_gate;
  TensorView grad_weight;  ///< Optional, [D], of any of the three types.
};

DELTARELAY_API std::size_t workspace_bytes(const GatedNormForward& call, int threads = 0);
DELTARELAY_API std::size_t workspace_bytes(const GatedNormBackward& call, int threads = 0);

DELTARELAY_API void run(const GatedNormForward& call, const Execution& execution);
DELTARELAY_API void run(const GatedNormBackward& call, const Execution& execution);

}  // namespace deltarelay
