// What the convolution kernels are given, and the interface that each back end implements. Everything here has passed
// validation. Tensors of tokens are [B, T, D], of one type, with a channel stride of 1; all other strides are free.
// A state is float32 [N, D, W]: a document's last W inputs, the newest last.
#pragma once

#include <cstddef>
#include <cstdint>

#include "deltarelay/tensor.h"
#include "interface/requests.h"

namespace deltarelay {

inline constexpr int kMaxConvolutionWidth = 128;

struct ConvolutionProblem {
  std::int64_t batch = 0;      ///< B; 1 with `cu_seqlens`.
  std::int64_t tokens = 0;     ///< T; may be 0.
  std::int64_t documents = 0;  ///< N; B without `cu_seqlens`; may be 0.
  std::int64_t channels = 0;   ///< D, at least 1.
  int width = 0;               ///< W in [1, kMaxConvolutionWidth]
  bool silu = false;

  TensorView x;
  TensorView weight;         ///< [D, W], any of the three float types.
  TensorView bias;           ///< Optional, [D], any of the three float types.
  TensorView initial_state;  ///< Optional.
  TensorView cu_seqlens;     ///< Optional, as for the delta rule.
};

struct ConvolutionForwardParams {
  ConvolutionProblem problem;
  TensorView residual;     ///< Optional; added after the activation.
  TensorView output;       ///< Optional.
  TensorView final_state;  ///< Optional.
};

/// Without `grad_x`, only `grad_initial_state` is written.
struct ConvolutionBackwardParams {
  ConvolutionProblem problem;
  TensorView grad_output;
  TensorView grad_final_state;  ///< Optional.

  TensorView grad_x;
  TensorView grad_weight;
  TensorView grad_bias;           ///< Optional.
  TensorView grad_residual;       ///< Optional.
  TensorView grad_initial_state;  ///< Optional.
};

/// Continues each sequence from its slot, and leaves its states in the pool. `problem` has no initial state.
struct ConvolutionUpdateParams {
  ConvolutionProblem problem;
  Sequences sequences;
  TensorView pool;  ///< [slots, D, columns], with at least W - 1 columns; any of the three float types.
  TensorView residual;
  TensorView output;
  /// The output holds a forward from zero states already, so only the tokens that see a state are written again.
  bool after_forward = false;
  SlotOptions options;

  [[nodiscard]] constexpr Requests requests() const { return {sequences, options}; }

  /// How many columns of a slot hold the inputs before a sequence's tokens, and the first of them.
  [[nodiscard]] constexpr std::int64_t history_columns() const {
    return options.window_accepted.dims < 0 ? pool.shape[2] : problem.width - 1;
  }
  [[nodiscard]] constexpr std::int64_t history_begin(const Sequence& sequence) const {
    if (options.window_accepted.dims < 0) return 0;
    return clamped(integer_at(options.window_accepted, sequence.index), 1, pool.shape[2] - problem.width + 2) - 1;
  }

  /// How many columns of its last slot a sequence writes.
  [[nodiscard]] constexpr std::int64_t final_columns(const Sequence& sequence) const {
    if (options.window_accepted.dims < 0) return pool.shape[2];
    return clamped(problem.width - 2 + sequence.length, problem.width - 1, pool.shape[2]);
  }

  [[nodiscard]] constexpr std::int64_t outputs_of(const Sequence& sequence) const {
    if (!after_forward) return sequence.length;
    if (sequence.padding) return sequence.index == sequences.count ? 0 : sequence.length;
    return sequence.first_slot == kNoSlot ? 0 : clamped(problem.width - 1, 0, sequence.length);
  }
};

/// Row r of `result` is the sum of the rows `table[i]` of `source`, for i from `table[r]` up to `table[r + 1]`.
struct RowSumParams {
  TensorView source;  ///< Contiguous float32 [rows, D].
  TensorView table;   ///< Contiguous int64.
  TensorView result;  ///< Contiguous float32 [rows, D].
};

class ConvolutionKernels {
 public:
  virtual ~ConvolutionKernels() = default;

  /// Only the backward needs a workspace.
  [[nodiscard]] virtual std::size_t workspace_bytes(const ConvolutionBackwardParams& params) const = 0;

  virtual void run(const ConvolutionForwardParams& params, const Execution& execution) const = 0;
  virtual void run(const ConvolutionBackwardParams& params, const Execution& execution) const = 0;
  virtual void run(const ConvolutionUpdateParams& params, const Execution& execution) const = 0;
  virtual void run(const RowSumParams& params, const Execution& execution) const = 0;
};

}  // namespace deltarelay
