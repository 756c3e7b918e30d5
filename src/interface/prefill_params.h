// The recurrence's prefill as one pass, in place on a pool. Everything here has passed validation.
#pragma once

#include "core/arena.h"
#include "core/views.h"
#include "interface/decode_kernels.h"
#include "interface/delta_rule_params.h"
#include "interface/requests.h"

namespace deltarelay {

/// The stops change no other bit. With `batch_invariant`, one at a multiple of 64 tokens has the bits of a prefill that
/// ends there.
struct PrefillParams {
  DeltaRuleProblem problem;
  Sequences sequences;
  SlotOptions options;
  TensorView pool;  ///< [slots, HV, K, V], any of the three float types.
  TensorView output;
};

/// float32 states in the order of K and V that `model` has.
inline TensorView take_float_states(const TensorView& model, std::int64_t rows, Arena& arena) {
  const int inner = keys_are_inner(model) ? 2 : 3;
  TensorView like = resized(model, 0, rows).transpose(inner, 3);
  like.dtype = DType::float32;
  return arena.take_like(like).transpose(inner, 3);
}

}  // namespace deltarelay
