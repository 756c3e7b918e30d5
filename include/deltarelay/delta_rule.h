// Gated DeltaNet and Kimi Delta Attention. Fill in a call, give it `workspace_bytes` of scratch memory, and `run` it.
// Every function throws ValueError or TypeError on bad input, before it writes or sends anything.
//
// B batch rows, T tokens, N documents, H key heads, HV value heads, K and V head sizes of at most 256.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "deltarelay/export.h"
#include "deltarelay/tensor.h"

namespace deltarelay {

class Context;

enum class DeltaRule : std::uint8_t {
  gdn,  ///< One decay for each head.
  kda,  ///< One decay for each key channel.
};

struct DeltaRuleOptions {
  DeltaRule rule = DeltaRule::gdn;
  std::optional<float> scale;  ///< Multiplies q; 1 / sqrt(K) by default.
  bool use_qk_l2norm_in_kernel = false;
  bool use_beta_sigmoid_in_kernel = false;
  bool allow_neg_eigval = false;  ///< Doubles the sigmoid of beta.
  bool state_v_first = false;     ///< States are [N, HV, V, K] instead of [N, HV, K, V].
  /// The log decay is -exp(A_log) * softplus(g + dt_bias), or lower_bound * sigmoid(exp(A_log) * (g + dt_bias)).
  bool use_gate_in_kernel = false;
  std::optional<float> lower_bound;
  /// Lets a piece of a split document forget its entry state once that has shrunk below rounding.
  bool allow_fade = true;
  /// A document's bits do not depend on what it is packed with. It excludes a context.
  bool batch_invariant = false;
};

/// Tensors are float32, bfloat16 or float16, with any strides, on the device of k.
struct DeltaRuleInputs {
  TensorView q;              ///< [B, T, H, K], of the type of k.
  TensorView k;              ///< [B, T, H, K]
  TensorView v;              ///< [B, T, HV, V], of the type of k.
  TensorView g;              ///< The log decay: [B, T, HV] for GDN, [B, T, HV, K] for KDA.
  TensorView beta;           ///< [B, T, HV]
  TensorView initial_state;  ///< Optional, float32.
  TensorView a_log;          ///< With `use_gate_in_kernel`: [HV].
  TensorView dt_bias;        ///< Optional, with `use_gate_in_kernel`: [HV] for GDN, [HV * K] or [HV, K] for KDA.
  /// Optional, for B = 1: the N + 1 document boundaries, int32 or int64, on the device of k or on the host.
  TensorView cu_seqlens;
  TensorView cu_seqlens_cpu;  ///< Optional: a copy on the host, which is only checked.
  DeltaRuleOptions options;
  /// Optional: the tensors hold this rank's tokens, states have a row for each global document, and the context's
  /// boundaries replace `cu_seqlens` in each row of the batch. Every rank of the context must make the call.
  const Context* context = nullptr;
};

struct DeltaRuleForward {
  DeltaRuleInputs inputs;
  TensorView output;       ///< Of the shape and type of v.
  TensorView final_state;  ///< Optional, float32.
  bool save_for_backward = false;
  Buffer saved;  ///< At least `saved_bytes` where `save_for_backward`.
};

/// Each gradient has the shape and type of its tensor, and is overwritten.
struct DeltaRuleBackward {
  DeltaRuleInputs inputs;  ///< As in the forward.
  Buffer saved;            ///< What the forward wrote, or a copy of it. It is only read.
  TensorView grad_output;
  TensorView grad_final_state;  ///< Optional.

  TensorView grad_q;
  TensorView grad_k;
  TensorView grad_v;
  TensorView grad_g;
  TensorView grad_beta;
  TensorView grad_initial_state;  ///< Optional.
  TensorView grad_a_log;          ///< Optional.
  TensorView grad_dt_bias;        ///< Optional.
};

/// Each document as an affine map: final_state = transition @ initial_state + state.
struct StateSummary {
  DeltaRuleInputs inputs;  ///< Without q, an initial state or a context.
  TensorView state;        ///< float32
  TensorView transition;   ///< Optional, float32 [N, HV, K, K].
};

/// The same for gradients: grad_initial_state = transition^T @ grad_final_state + gradient.
struct StateGradientSummary {
  DeltaRuleInputs inputs;  ///< Without v, an initial state or a context.
  TensorView grad_output;  ///< [B, T, HV, V], of the type of k.
  TensorView gradient;     ///< float32
};

/// For each document the identity, then the transition from its start to the end of each of its chunks.
struct ChunkTransitions {
  DeltaRuleInputs inputs;  ///< Without q, v, an initial state or a context. `cu_seqlens` is on the host.
  std::int64_t chunk_size = 64;
  TensorView transitions;  ///< float32 [chunks + N, HV, K, K]
};

using StateShape = std::array<std::int64_t, 4>;

/// A bound on `saved_bytes` that is linear in the tokens, for those who plan memory before they know the lengths.
struct SavedSize {
  std::size_t per_token = 0;
  std::size_t fixed = 0;

  /// For B T tokens, in any number of documents.
  [[nodiscard]] std::size_t bytes(std::size_t tokens) const { return per_token * tokens + fixed; }
};

// These read only a call's inputs, so they can size its outputs.
DELTARELAY_API StateShape state_shape(const DeltaRuleForward& call);
DELTARELAY_API StateShape state_shape(const StateSummary& call);
DELTARELAY_API StateShape state_shape(const StateGradientSummary& call);
DELTARELAY_API std::size_t saved_bytes(const DeltaRuleForward& call);
/// Holds for every call with this one's rule, device, type of k, heads and head sizes. None may have a context.
DELTARELAY_API SavedSize saved_size(const DeltaRuleForward& call);
/// Each document's first slot, and then the number of slots.
DELTARELAY_API std::vector<std::int64_t> slot_offsets(const ChunkTransitions& call);

// These need the complete call, and the `Execution::threads` that it will run with.
DELTARELAY_API std::size_t workspace_bytes(const DeltaRuleForward& call, int threads = 0);
DELTARELAY_API std::size_t workspace_bytes(const DeltaRuleBackward& call, int threads = 0);
DELTARELAY_API std::size_t workspace_bytes(const StateSummary& call, int threads = 0);
DELTARELAY_API std::size_t workspace_bytes(const StateGradientSummary& call, int threads = 0);
DELTARELAY_API std::size_t workspace_bytes(const ChunkTransitions& call, int threads = 0);

// On a GPU these enqueue their work on the stream and return. No output may overlap another argument.
DELTARELAY_API void run(const DeltaRuleForward& call, const Execution& execution);
DELTARELAY_API void run(const DeltaRuleBackward& call, const Execution& execution);
DELTARELAY_API void run(const StateSummary& call, const Execution& execution);
DELTARELAY_API void run(const StateGradientSummary& call, const Execution& execution);
DELTARELAY_API void run(const ChunkTransitions& call, const Execution& execution);

}  // namespace deltarelay
