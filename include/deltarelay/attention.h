// Softmax attention on packed documents, in memory that is linear in the tokens.
//
// Calls work as in delta_rule.h. Tq and Tk tokens, N documents, H query heads and HK key heads, with H a multiple of
// HK. The head sizes D and DV are at most 256.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "deltarelay/export.h"
#include "deltarelay/tensor.h"

namespace deltarelay {

class Context;

/// Query i of a document sees its keys from d - `window_left` to d + `window_right`, where d is the query's diagonal.
struct AttentionOptions {
  bool causal = false;                       ///< Also hides the keys after d.
  std::optional<std::int64_t> window_left;   ///< No bound where absent. It may be negative.
  std::optional<std::int64_t> window_right;  ///< Likewise.
  bool bottom_right = true;                  ///< d is i + the document's keys - its queries; else i.
  std::optional<float> scale;                ///< Multiplies the scores; 1 / sqrt(D) where absent.
};

/// Some tokens' compact keys on the rank that uses them. All are contiguous, in the call's workspace.
struct LatentRows {
  TensorView latent;            ///< [rows, C], of the type of q.
  std::int64_t first_head = 0;  ///< The tensors below have h heads from this one: all, or a share under Ulysses.
  TensorView k;                 ///< [rows, h, D], of the type of q.
  TensorView v;                 ///< [rows, h, DV], likewise.

  // Only in a backward.
  TensorView grad_k;       ///< Of the shape of k, and of its type or float32.
  TensorView grad_v;       ///< Likewise.
  TensorView grad_latent;  ///< float32 [rows, C].
};

/// Latent attention under a context: C values of each token travel in the place of its H keys and values. The two
/// functions are the caller's matrix products. They are called during `run`, and must work on its stream.
struct LatentKeys {
  TensorView latent;            ///< [Tk, C], of the type of q.
  std::int64_t value_size = 0;  ///< DV
  /// Writes `k` and `v`. Each row depends on that row of `latent` alone.
  std::function<void(const LatentRows&)> expand;
  /// Only in a backward: writes `grad_latent`, and adds to the gradients of the caller's weights. It may overwrite
  /// `k` and `v`.
  std::function<void(const LatentRows&)> contract;
};

/// q, k and v are all float32, bfloat16 or float16. Tensors have any strides, and lie on the device of q.
struct AttentionInputs {
  TensorView q;  ///< [Tq, H, D]
  TensorView k;  ///< [Tk, HK, D]
  TensorView v;  ///< [Tk, HK, DV]
  /// Optional, [N + 1], int32 or int64, on the host or with q. Tokens past the last boundary are padding.
  TensorView cu_seqlens_q;
  TensorView cu_seqlens_k;  ///< Likewise, on the same device; `cu_seqlens_q` where absent.
  /// Optional, bool [Tq, Tk] or [H, Tq, Tk]. False hides a key that the documents and the options would show.
  TensorView mask;
  AttentionOptions options;
  /// If set, every rank of it makes the call, and all tensors hold this rank's tokens. Its boundaries replace
  /// `cu_seqlens_q`, and there is neither a `cu_seqlens_k` nor a `mask`.
  const Context* context = nullptr;
  const LatentKeys* latent = nullptr;  ///< If set, it replaces k and v. It needs `context`.
};

/// A query that sees no key has 0, -inf and 0.
struct AttentionResult {
  TensorView output;   ///< [Tq, H, DV], of the type of q or float32.
  TensorView row_max;  ///< float32 [Tq, H]: the largest scaled score.
  TensorView row_sum;  ///< float32 [Tq, H]: the sum of exp(score - row_max).
};

struct AttentionForward {
  AttentionInputs inputs;
  AttentionResult result;
};

/// Each gradient has the shape and type of its tensor, and is overwritten.
struct AttentionBackward {
  AttentionInputs inputs;  ///< As in the forward.
  AttentionResult result;  ///< What the forward wrote. It is only read.
  TensorView grad_output;  ///< Of the type of q.

  TensorView grad_q;
  TensorView grad_k;
  TensorView grad_v;
  /// If false, a GPU may add in an order that varies from call to call, which is faster for long documents.
  bool deterministic = true;
  TensorView grad_latent;  ///< With `inputs.latent`, in the place of `grad_k` and `grad_v`.
};

/// From the results of the same queries on two disjoint sets of keys, their result on the union.
/// Each output has any of the three float types.
struct AttentionMerge {
  AttentionResult first;
  AttentionResult second;
  AttentionResult merged;  ///< May be `first` itself.
};

DELTARELAY_API std::array<std::int64_t, 3> output_shape(const AttentionForward& call);

DELTARELAY_API std::size_t workspace_bytes(const AttentionForward& call, int threads = 0);
DELTARELAY_API std::size_t workspace_bytes(const AttentionBackward& call, int threads = 0);
DELTARELAY_API std::size_t workspace_bytes(const AttentionMerge& call, int threads = 0);

DELTARELAY_API void run(const AttentionForward& call, const Execution& execution);
DELTARELAY_API void run(const AttentionBackward& call, const Execution& execution);
DELTARELAY_API void run(const AttentionMerge& call, const Execution& execution);

}  // namespace deltarelay
