// Decoding, and prefill in place on a pool of states. Calls work as in delta_rule.h, and take no context.
//
// Each document is a sequence's new tokens. With `state_indices`, `inputs.initial_state` is the pool: it has a row for
// each slot, any strides, and is overwritten. The recurrence's pool is float32; the convolution's has any float type.
#pragma once

#include <cstddef>
#include <cstdint>

#include "deltarelay/convolution.h"
#include "deltarelay/delta_rule.h"
#include "deltarelay/export.h"
#include "deltarelay/tensor.h"

namespace deltarelay {

/// Which slots of a pool the N sequences use. The tensors lie on the device of the tokens, and indices are int32 or
/// int64. No two sequences may share a slot. On a GPU the values are unchecked, and a slot past the pool counts as -1.
struct Slots {
  /// [N]: the slot that a sequence starts from and ends in. -1 marks padding, which gives zeros and touches no slot.
  /// In decoding also [N, S], for up to S draft tokens: the state after token j goes to the slot in column j.
  TensorView state_indices;
  /// Optional, bool [N]. False marks a sequence without history: it starts from zero, whatever its slot holds.
  TensorView has_initial_state;
  /// Optional, with draft tokens: [N], from 1 to S, and 1 by default. The sequence starts from the slot in the column
  /// before this number, which holds the state after the last accepted token of the call before.
  TensorView num_accepted_tokens;
  /// Optional, in prefill: [N, C]. The state after (c + 1) * checkpoint_every of a sequence's tokens goes to the slot
  /// in column c, unless that is -1 or the sequence is shorter.
  TensorView checkpoint_indices;
  std::int64_t checkpoint_every = 0;
};

/// The recurrence one token at a time, which is the faster way for a few tokens.
struct DeltaRuleDecode {
  DeltaRuleInputs inputs;
  Slots slots;             ///< Optional.
  TensorView output;       ///< Of the shape and type of v.
  TensorView final_state;  ///< Optional, without `state_indices`.
};

struct DeltaRulePrefill {
  DeltaRuleInputs inputs;
  Slots slots;
  TensorView output;
};

/// The convolution for a few tokens. It always overwrites `inputs.initial_state`.
struct ConvolutionUpdate {
  ConvolutionInputs inputs;
  Slots slots;        ///< Optional; by default sequence n has slot n.
  TensorView output;  ///< Of the shape and type of x.
};

struct ConvolutionPrefill {
  ConvolutionInputs inputs;
  Slots slots;
  TensorView output;
};

/// The shape of a final state. It reads only the call's inputs.
DELTARELAY_API StateShape state_shape(const DeltaRuleDecode& call);

DELTARELAY_API std::size_t workspace_bytes(const DeltaRuleDecode& call, int threads = 0);
DELTARELAY_API std::size_t workspace_bytes(const DeltaRulePrefill& call, int threads = 0);
DELTARELAY_API std::size_t workspace_bytes(const ConvolutionUpdate& call, int threads = 0);
DELTARELAY_API std::size_t workspace_bytes(const ConvolutionPrefill& call, int threads = 0);

DELTARELAY_API void run(const DeltaRuleDecode& call, const Execution& execution);
DELTARELAY_API void run(const DeltaRulePrefill& call, const Execution& execution);
DELTARELAY_API void run(const ConvolutionUpdate& call, const Execution& execution);
DELTARELAY_API void run(const ConvolutionPrefill& call, const Execution& execution);

}  // namespace deltarelay
