// What the kernels of sparse attention are given, and the interfaces that a back end implements. Everything here has
// passed validation, but on a GPU not the values of the indices. Views may have any strides, and outputs overlap
// nothing. Tq and Tk differ under a context, and either may be 0. deltarelay/sparse.h defines the results.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "deltarelay/attention.h"
#include "deltarelay/tensor.h"

namespace deltarelay {

inline constexpr std::int32_t kNoGroup = -1;

/// Consecutive queries of one document. The keys hold that document from its start up to the last of these queries.
struct SparseSegment {
  std::int64_t query_begin = 0;
  std::int64_t queries = 0;
  std::int64_t key_begin = 0;  ///< The row of the keys where the document starts.
  std::int64_t position = 0;   ///< Of the first query, within the document.
};

/// One query's place in its document.
struct SparseQuery {
  std::int64_t key_begin = 0;
  int position = 0;
  int group_size = 1;

  /// Also the number of the query's own group, while that is unfinished.
  [[nodiscard]] constexpr int complete_groups() const { return (position + 1) / group_size; }
  [[nodiscard]] constexpr bool has_tail() const { return (position + 1) % group_size != 0; }
  /// Any other index chooses nothing.
  [[nodiscard]] constexpr bool sees(std::int32_t group) const { return group >= 0 && group <= position / group_size; }
  /// Only these have a score, and count in the loss.
  [[nodiscard]] constexpr bool scores(std::int32_t group) const { return group >= 0 && group < complete_groups(); }

  // For a group that it sees: the row of its first key, and how many of its keys are not after the query.
  [[nodiscard]] constexpr std::int64_t first_row(std::int32_t group) const {
    return key_begin + std::int64_t{group} * group_size;
  }
  [[nodiscard]] constexpr int visible_keys(std::int32_t group) const {
    return scores(group) ? group_size : (position + 1) % group_size;
  }
  /// The row of the indexer's keys for a group that it scores.
  [[nodiscard]] constexpr std::int64_t indexer_row(std::int32_t group) const {
    return first_row(group) + group_size - 1;
  }
};

/// Where the queries stand among the keys. A query that no document holds sees nothing, and its inputs may hold NaN.
struct SparseDocuments {
  int group_size = 1;
  /// On the host, read before a call returns. None is empty, and they ascend in both `query_begin` and `key_begin`. No
  /// two share a query; neighbours with the same `key_begin` share their keys.
  std::span<const SparseSegment> segments;
  /// Only on a GPU, in place of `segments`: unchecked boundaries there, which kernels clamp. Tq is then Tk.
  TensorView cu_seqlens;
};

struct IndexerProblem {
  TensorView q;        ///< [Tq, HI, DI]
  TensorView k;        ///< [Tk, DI], of the type of q. Rows that end no group may hold NaN.
  TensorView weights;  ///< Optional, [Tq, HI], of the type of q or float32.
  float scale = 1;     ///< Positive.

  [[nodiscard]] int heads() const { return static_cast<int>(q.shape[1]); }
  [[nodiscard]] int dim() const { return static_cast<int>(q.shape[2]); }
};

/// Writes every row. A score's bits must not depend on where its query and key lie in the call, or a split would change
/// the choice. Scores compare as numbers, so -0 ties with 0.
struct SelectionParams {
  IndexerProblem indexer;
  SparseDocuments documents;
  int best = 1;        ///< How many complete groups a query chooses.
  bool tail = false;   ///< The unfinished group comes straight after them. False where groups have one token.
  TensorView indices;  ///< int32 [Tq, best + tail]
  TensorView row_max;  ///< Optional, float32 [Tq].
  TensorView row_sum;  ///< With `row_max`.
};

struct SparseAttentionProblem {
  TensorView q;        ///< [Tq, H, D]
  TensorView k;        ///< [Tk, HK, D], of the type of q.
  TensorView v;        ///< [Tk, HK, DV], likewise. Absent in the loss.
  TensorView indices;  ///< int32 [Tq, K], with K at least 1. Absent in the dense loss.
  float scale = 1;
  SparseDocuments documents;

  [[nodiscard]] int heads() const { return static_cast<int>(q.shape[1]); }
  [[nodiscard]] int key_heads() const { return static_cast<int>(k.shape[1]); }
  [[nodiscard]] int key_dim() const { return static_cast<int>(k.shape[2]); }
  [[nodiscard]] int value_dim() const { return static_cast<int>(v.shape[2]); }
};

/// Writes every row of `result`, whose output has the type of q.
struct SparseForwardParams {
  SparseAttentionProblem problem;
  AttentionResult result;
};

/// Writes every row of the gradients.
struct SparseBackwardParams {
  SparseAttentionProblem problem;
  AttentionResult result;
  TensorView grad_output;  ///< Of the type of q.

  TensorView grad_q;  ///< Likewise.
  TensorView grad_k;  ///< Of the type of q, or float32.
  TensorView grad_v;  ///< Of the type of `grad_k`.
  bool deterministic = true;
};

struct IndexerLossProblem {
  IndexerProblem indexer;  ///< Of the type of attention's q.
  SparseAttentionProblem attention;
  TensorView row_max;  ///< float32 [Tq, H]
  TensorView row_sum;  ///< Likewise. A head whose sum is 0 has no weights.
};

/// Writes every row. Without a complete group the statistics are -inf, 0 and 0.
struct IndexerLossForwardParams {
  IndexerLossProblem problem;
  TensorView loss;        ///< float32 [Tq]
  TensorView statistics;  ///< float32 [Tq, 3]
};

/// Writes every row of the gradients. That of the scores is grad_loss * (softmax(I) - p), or 0 where p sums to 0.
struct IndexerLossBackwardParams {
  IndexerLossProblem problem;
  TensorView statistics;
  TensorView grad_loss;  ///< float32 [Tq]

  TensorView grad_q;        ///< Of the indexer's type.
  TensorView grad_k;        ///< Of that type, or float32.
  TensorView grad_weights;  ///< Only with weights, and of their type.
  bool deterministic = true;
};

/// One pass's kernels.
template <class Params>
class SparseKernel {
 public:
  virtual ~SparseKernel() = default;

  /// Reads the segments, and no tensor's memory.
  [[nodiscard]] virtual std::size_t workspace_bytes(const Params& params, int threads) const = 0;
  virtual void run(const Params& params, const Execution& execution) const = 0;
};

struct SparseKernels {
  const SparseKernel<SelectionParams>* selection = nullptr;
  const SparseKernel<SparseForwardParams>* forward = nullptr;
  const SparseKernel<SparseBackwardParams>* backward = nullptr;
  const SparseKernel<IndexerLossForwardParams>* loss_forward = nullptr;
  const SparseKernel<IndexerLossBackwardParams>* loss_backward = nullptr;
};

}  // namespace deltarelay
