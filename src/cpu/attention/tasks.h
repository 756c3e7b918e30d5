// What the threading code hands to the attention kernels of an instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "interface/attention_band.h"

namespace deltarelay::cpu::attention {

/// Queries and keys meet in square blocks, counted from a segment's starts.
inline constexpr int kBlockTokens = 64;
/// The most blocks of its own side that a task holds. It converts each block of the other side once for all of them.
inline constexpr int kTaskBlocks = 8;

constexpr int blocks_for(int tokens) { return (tokens + kBlockTokens - 1) / kBlockTokens; }

/// Some queries of one head, in a band whose rows are queries.
struct QueryTask {
  Band band;
  Interval rows;
  int head = 0;
};

/// The `index`-th `span` keys of one key head, in a band whose rows are keys.
struct KeyTask {
  Band band;
  int index = 0;
  int span = 0;
  int key_head = 0;
  /// Where a band has several tasks, they add to each block of dQ in turn. Else these are null.
  float* query_sums = nullptr;  ///< [H, the band's queries, D], both padded to whole tiles.
  int* turns = nullptr;         ///< [H, blocks of queries]: how many tasks have added. Zero at first.
};

/// Each call runs on the calling thread, in that thread's scratch. `row_dots` is [H, Tq], for rowsum(dO * O).
struct TargetKernels {
  std::size_t (*forward_scratch_bytes)(const AttentionProblem&);
  std::size_t (*backward_scratch_bytes)(const AttentionProblem&);

  void (*forward)(const AttentionForwardParams&, const QueryTask&, Buffer scratch);
  /// Fills `row_dots`, and writes dQ for the blocks that no key task visits.
  void (*prepare_backward)(const AttentionBackwardParams&, const QueryTask&, float* row_dots, Buffer scratch);
  /// Waits for the tasks of lower index in its band and key head, which must have started.
  void (*backward)(const AttentionBackwardParams&, const KeyTask&, const float* row_dots, Buffer scratch);
  /// At most 16 rows.
  void (*merge)(const AttentionMerge&, std::int64_t first_row, int rows, std::int64_t head);
};

}  // namespace deltarelay::cpu::attention
