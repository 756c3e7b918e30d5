// Decoding, and prefill in place on a pool of states. Calls work as in delta_rule.h.
//
// Each document is a sequence's new tokens. With `state_indices`, `inputs.initial_state` is the pool: it has a row for
// each slot, any strides and any float type, and is overwritten. The convolution's is [slots, D, columns], with at
// least W - 1 columns.
//
// Only prefill takes a context, with a batch of 1 and without checkpoints. The sequences are then the documents of all
// ranks, and each rank's pool gets every final state.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "deltarelay/convolution.h"
#include "deltarelay/delta_rule.h"
#include "deltarelay/export.h"
#include "deltarelay/tensor.h"

namespace deltarelay {

/// Which slots of a pool the N sequences use. The tensors lie on the device of the tokens, and indices are int32 or
/// int64. No two sequences may share a slot. On a GPU the values are unchecked, and a slot past the pool counts as -1.
/// A sequence without tokens may name any slot, and leaves it alone, unless it has no history.
struct Slots {
  /// [N]: the slot that a sequence starts from and ends in. -1 marks padding, which gives zeros and touches no slot.
  /// In decoding also [N, S], for up to S draft tokens: the state after token j goes to the slot in column j.
  TensorView state_indices;
  /// Optional, bool [N]. False marks a sequence without history: it starts from zero, whatever its slot holds.
  TensorView has_initial_state;
  /// Optional, with draft tokens: [N], from 1 to S, and 1 by default. The sequence starts from the slot in the column
  /// before this number, which holds the state after the last accepted token of the call before. See also
  /// `history_first`.
  TensorView num_accepted_tokens;
  /// Optional, in prefill: [N, C]. The state after (c + 1) * checkpoint_every of a sequence's tokens goes to the slot
  /// in column c, unless that is -1 or the sequence is shorter.
  TensorView checkpoint_indices;
  std::int64_t checkpoint_every = 0;
  /// One more index that means what -1 does, wherever slots are named.
  std::int64_t padding_slot = -1;
  /// Instead of `checkpoint_every`: [N] or [N, C], like `checkpoint_indices`. The tokens before each checkpoint,
  /// which rise along a row. A negative number skips it.
  TensorView checkpoint_offsets;
  /// [rows, ...], of any float type: takes the checkpoints instead of the pool. With offsets [N] and no
  /// `checkpoint_indices`, sequence n has row n.
  TensorView checkpoint_states;
  /// In decoding: [rows, S, ...], of any float type: takes the state after each token, and the pool is only read.
  TensorView draft_states;
  /// Optional, [N]: each sequence's row of `draft_states`, or -1. By default sequence n has row n.
  TensorView draft_indices;
  /// [N, S], for a tree of draft tokens: the earlier token that each one follows. Column 0, the root's, is not
  /// read.
  TensorView draft_parents;
  /// What a convolution's slot holds; needed with more than W columns. False: the last inputs, the newest last. True:
  /// the last W - 1 inputs and then spare columns. With `num_accepted_tokens` and `state_indices` [N], that is a
  /// rolling window: it is read from column num_accepted_tokens - 1, and left holding W - 2 inputs and all new tokens.
  std::optional<bool> history_first;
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

/// A layer, and the most that a server gives it in one call.
struct ServingSizes {
  Device device;
  DeltaRule rule = DeltaRule::gdn;
  DType dtype = DType::bfloat16;  ///< Of q, k, v and x.
  std::int64_t key_heads = 0;
  std::int64_t value_heads = 0;
  std::int64_t key_dim = 0;
  std::int64_t value_dim = 0;
  std::int64_t channels = 0;  ///< Of the convolution; 0 without one.
  std::int64_t tokens = 0;    ///< Of all sequences, with padding.
  std::int64_t sequences = 0;
  std::int64_t checkpoint_every = 0;  ///< The smallest; 1 for `checkpoint_offsets`, and 0 without checkpoints.
  std::int64_t tree_tokens = 0;       ///< The columns of `draft_parents`.
};

/// At least the `workspace_bytes` of every call of this header within those sizes, whatever its strides and options.
DELTARELAY_API std::size_t workspace_bound(const ServingSizes& sizes, int threads = 0);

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
