// What the attention kernels are given, and the interface that each back end implements. Everything here has passed
// validation. Views may have any strides, and outputs overlap nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "deltarelay/attention.h"
#include "deltarelay/tensor.h"

namespace deltarelay {

inline constexpr int kMaxAttentionDim = 256;
/// Kernels count tokens in an int, and add two such counts.
inline constexpr std::int64_t kMaxAttentionTokens = 1'000'000'000;
/// A bound that hides nothing.
inline constexpr std::int64_t kUnbounded = std::int64_t{1} << 40;

/// Some rows of q against some rows of k and v. Counted from the segment's own starts, query i sees key j where
/// `lowest` <= j - i <= `highest`.
struct AttentionSegment {
  std::int64_t query_begin = 0;
  std::int64_t queries = 0;
  std::int64_t key_begin = 0;
  std::int64_t keys = 0;
  std::int64_t lowest = -kUnbounded;
  std::int64_t highest = kUnbounded;

  /// Some of its queries against some of its keys, both counted from its starts, under the same mask.
  [[nodiscard]] constexpr AttentionSegment part(std::int64_t first_query, std::int64_t query_count,
                                                std::int64_t first_key, std::int64_t key_count) const {
    const std::int64_t shift = first_query - first_key;
    return {query_begin + first_query, query_count, key_begin + first_key, key_count, lowest + shift, highest + shift};
  }
};

/// The band of every document, around its diagonal.
struct AttentionWindow {
  std::int64_t lowest = -kUnbounded;
  std::int64_t highest = kUnbounded;
  bool bottom_right = true;

  [[nodiscard]] constexpr AttentionSegment document(std::int64_t query_begin, std::int64_t queries,
                                                    std::int64_t key_begin, std::int64_t keys) const {
    const std::int64_t diagonal = bottom_right ? keys - queries : 0;
    return {query_begin, queries, key_begin, keys, lowest + diagonal, highest + diagonal};
  }
};

struct AttentionProblem {
  TensorView q;     ///< [Tq, H, D]; Tq may be 0.
  TensorView k;     ///< [Tk, HK, D], of the type of q; Tk may be 0.
  TensorView v;     ///< [Tk, HK, DV], of the type of q.
  TensorView mask;  ///< Optional, bool [H, Tq, Tk], by the rows of q and k. False hides.
  float scale = 1;

  /// On the host, in any order, and read before a call returns. No two share a query. In a backward no two share a key
  /// either: run those in turn, accumulating. A row that no segment holds counts as one that sees nothing.
  std::span<const AttentionSegment> segments;

  /// Only on a GPU, in place of `segments`: unchecked boundaries there, which kernels clamp, and their band.
  TensorView cu_seqlens_q;
  TensorView cu_seqlens_k;
  AttentionWindow window;

  [[nodiscard]] int heads() const { return static_cast<int>(q.shape[1]); }
  [[nodiscard]] int key_heads() const { return static_cast<int>(k.shape[1]); }
  [[nodiscard]] int key_dim() const { return static_cast<int>(k.shape[2]); }
  [[nodiscard]] int value_dim() const { return static_cast<int>(v.shape[2]); }
};

/// Writes every row of `result`. The output is normalised, also where it is a float32 part for a later merge.
struct AttentionForwardParams {
  AttentionProblem problem;
  AttentionResult result;
};

/// Gives the segments' share of the gradients.
struct AttentionBackwardParams {
  AttentionProblem problem;
  AttentionResult result;  ///< Over all the keys that each query sees, in these segments or elsewhere.
  TensorView grad_output;  ///< Of the type of q.

  // Each has the type of q, or float32.
  TensorView grad_q;
  TensorView grad_k;
  TensorView grad_v;
  bool accumulate_queries = false;  ///< Adds to `grad_q`, which is then float32. Else every row is written.
  bool accumulate_keys = false;     ///< The same for `grad_k` and `grad_v`.
  bool deterministic = true;        ///< As in `AttentionBackward`.
};

class AttentionKernels {
 public:
  virtual ~AttentionKernels() = default;

  // These read the segments, and no tensor's memory.
  [[nodiscard]] virtual std::size_t workspace_bytes(const AttentionForwardParams& params, int threads) const = 0;
  [[nodiscard]] virtual std::size_t workspace_bytes(const AttentionBackwardParams& params, int threads) const = 0;

  virtual void run(const AttentionForwardParams& params, const Execution& execution) const = 0;
  virtual void run(const AttentionBackwardParams& params, const Execution& execution) const = 0;
  /// Needs no workspace.
  virtual void run(const AttentionMerge& params, const Execution& execution) const = 0;
};

}  // namespace deltarelay
