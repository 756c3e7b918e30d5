// The parameter structs in the form that kernels read.
#pragma once

#include <cstdint>

#include "core/integers.h"
#include "deltarelay/tensor.h"
#include "interface/delta_rule_params.h"

namespace deltarelay::cuda {

inline constexpr int kChunk = 64;

/// [B, T, heads, width]. Strides count elements.
struct TokenTensor {
  void* data = nullptr;
  std::int64_t batch_stride = 0;
  std::int64_t token_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t channel_stride = 0;
  int heads = 0;
  int width = 0;
  DType dtype = DType::float32;
  bool vectorized = false;  ///< Every row is a whole number of aligned 16-byte vectors.
};

/// float32 matrices [count, HV, rows, columns], for the indices from `first` on.
struct StateTensor {
  float* data = nullptr;
  std::int64_t index_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  int first = 0;
  int count = 0;
  int rows = 0;
  int columns = 0;
};

/// [HV, channels]; zero where `data` is null.
struct HeadTensor {
  void* data = nullptr;
  std::int64_t head_stride = 0;
  std::int64_t channel_stride = 0;
  DType dtype = DType::float32;
};

/// Where the documents lie, and how their chunks are dealt out. Chunk j of document d has the slot
/// begin(d) / 64 + d + j, which needs no table and leaves at most one slot unused for each document. The slots are cut
/// into equal ranges, and one block of threads walks each range of each head.
struct ChunkSchedule {
  Integers bounds;  ///< cu_seqlens; absent for a dense batch.
  int documents = 0;
  int row_tokens = 0;  ///< T
  int slots = 0;
  int ranges = 1;                 ///< Only `set_ranges` writes this and the next.
  std::uint64_t range_slots = 0;  ///< slots / ranges, rounded up to 32 bits after the point.
  /// Whether each document belongs, whole, to the range of its first slot. Its bits then depend on nothing else.
  bool uncut = false;
  const int* cuts = nullptr;  ///< Optional, [ranges + 1]: the first slots of unequal ranges.

  void set_ranges(int count) {
    ranges = count;
    range_slots = ((static_cast<std::uint64_t>(slots) << 32) + count - 1) / count;
  }
  [[nodiscard]] bool cuts_documents() const { return ranges > 1 && !uncut; }
};

struct Problem {
  ChunkSchedule schedule;
  TokenTensor q;
  TokenTensor k;
  TokenTensor v;
  TokenTensor g;
  TokenTensor beta;
  HeadTensor a_log;
  HeadTensor dt_bias;
  int value_heads = 0;
  int group = 1;  ///< Value heads for each key head.
  int key_dim = 0;
  int value_dim = 0;
  int tokens = 0;  ///< B T
  float scale = 1;
  float lower_bound = 0;
  float beta_sigmoid_scale = 0;
  GateActivation gate = GateActivation::none;
  bool normalize_qk = false;
  bool decay_per_channel = false;
};

/// The state flows forward in time, and its gradient backward.
enum class Flow : std::uint8_t { forward, backward };

/// Where a scan finds the state that flows into each piece, and leaves the one that flows out of a document.
struct Boundaries {
  StateTensor document_inflow;
  StateTensor range_inflow;  ///< For a document that comes from the neighbouring range.
  StateTensor document_outflow;
};

/// Whether the norm of a transition is below the threshold, or below its root. Two halves in a row make a whole.
enum class Fade : std::uint8_t { none, half, whole };

/// Pieces as affine maps: outflow = transition inflow + offset.
struct Summaries {
  Flow flow = Flow::forward;
  float fade_threshold = 0;
  int parts = 1;  ///< How many of their ranges make one of the scan's.
  /// Whether whole documents are asked for, or only what flows from one range into the next.
  bool whole_documents = false;
  /// If not negative, the only whole document that is asked for. It has tokens.
  int only_document = -1;
  StateTensor document_offset;
  StateTensor document_transition;
  // Index r is the piece that leaves range r. With `whole_documents`, ranges + r is the one that enters and ends there.
  StateTensor offset;
  StateTensor transition;
  Fade* fades = nullptr;  ///< [index, HV, kFadeFlags], for each 64 rows of the transition.

  /// How many of the scan's ranges need a summary, given the schedule of the parts. Nothing flows on from the last.
  [[nodiscard]] constexpr int needed_ranges(const ChunkSchedule& schedule) const {
    return schedule.ranges / parts - (whole_documents ? 0 : 1);
  }
};

inline constexpr int kFadeFlags = kMaxHeadDim / 64;

/// How large one document and head's values are, and their gradients, as the bits of floats. See gains.cuh.
struct alignas(8) Peaks {
  std::uint32_t values;
  std::uint32_t gradients;
};

/// The gradients of the tokens' inputs, and [shares, HV, channels] of those of the gate's parameters, or null.
struct Gradients {
  TokenTensor q;
  TokenTensor k;
  TokenTensor v;
  TokenTensor g;
  TokenTensor beta;
  float* a_log_shares = nullptr;
  float* dt_bias_shares = nullptr;
};

/// A view [B, T, heads] has width 1.
TokenTensor token_tensor(const TensorView& view);
StateTensor state_tensor(const TensorView& view, std::int64_t first = 0);
inline StateTensor state_tensor(const StateRows& rows) { return state_tensor(rows.rows, rows.first_document); }
HeadTensor head_tensor(const TensorView& view);
/// With one range.
Problem device_problem(const DeltaRuleProblem& problem);

}  // namespace deltarelay::cuda
