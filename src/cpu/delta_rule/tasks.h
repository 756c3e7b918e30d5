// What the threading code hands to the kernels of an instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/tiles.h"
#include "deltarelay/tensor.h"
#include "interface/delta_rule_params.h"

namespace deltarelay::cpu {

static_assert(tiles_for(kMaxHeadDim) <= kMaxTiles);

/// The forward saves the state before each segment of a document but the first.
inline constexpr int kSegmentChunks = 16;
inline constexpr int kSegmentTokens = kSegmentChunks * kTile;

struct Document {
  std::int64_t index = 0;
  std::int64_t batch = 0;     ///< Its row of the batch.
  std::int64_t begin = 0;     ///< Its first token in that row.
  std::int64_t length = 0;    ///< In tokens.
  std::int64_t position = 0;  ///< Its first token, counted over all rows.

  /// An empty document has one, which carries its state through.
  [[nodiscard]] std::int64_t segments() const { return length == 0 ? 1 : (length - 1) / kSegmentTokens + 1; }
  [[nodiscard]] std::int64_t chunks() const { return (length + kTile - 1) / kTile; }
  /// Segments past the first start at least `kSegmentTokens` apart, even across documents, so no two share a slot.
  [[nodiscard]] std::int64_t checkpoint_slot(std::int64_t segment) const {
    return position / kSegmentTokens + segment - 1;
  }
  /// Unique among all segments, first ones included.
  [[nodiscard]] std::int64_t segment_slot(std::int64_t segment) const {
    return index + position / kSegmentTokens + segment;
  }
};

/// Some value heads of one key head in one document: one of `parts` even shares of their states' columns.
struct ChainTask {
  Document document;
  int first_head = 0;
  int heads = 1;
  int part = 0;
  int parts = 1;
};

/// The backward of some segments of a document, for all the value heads of one key head.
struct SegmentTask {
  Document document;
  int key_head = 0;
  std::int64_t first_segment = 0;
  std::int64_t end_segment = 0;
};

/// The part of the backward's workspace that all threads share.
struct BackwardShared {
  /// [checkpoint slots, HV] states, as in the saved memory: dS before each segment of the documents that are split.
  void* boundary_gradients = nullptr;
  /// [segment slots, HV, C + 1]: each segment's share of the gradients of dt_bias, then of A_log. May be null.
  float* gate_gradients = nullptr;
};

/// The kernels of one instruction set. Each call runs one task on the calling thread, in that thread's scratch.
struct TargetKernels {
  std::size_t (*scan_scratch_bytes)(const DeltaRuleProblem&);
  std::size_t (*backward_scratch_bytes)(const DeltaRuleProblem&);

  void (*forward)(const DeltaRuleForwardParams&, const ChainTask&, Buffer scratch);
  void (*state_summary)(const StateSummaryParams&, const ChainTask&, Buffer scratch);
  void (*gradient_summary)(const GradientSummaryParams&, const ChainTask&, Buffer scratch);
  /// Fills `boundary_gradients`, after which the segments of that document are independent.
  void (*boundary_gradients)(const DeltaRuleBackwardParams&, const BackwardShared&, const ChainTask&, Buffer scratch);
  void (*backward)(const DeltaRuleBackwardParams&, const BackwardShared&, const SegmentTask&, Buffer scratch);

  /// Rounds `values` to the type of a view with one dimension.
  void (*store_floats)(const TensorView& destination, const float* values);
};

}  // namespace deltarelay::cpu
