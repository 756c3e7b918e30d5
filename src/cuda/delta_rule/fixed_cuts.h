// Ranges for `batch_invariant`. A document is cut into segments, counted from its start, and nowhere else. So its
// summaries and its bits depend on nothing but itself.
#pragma once

#include "core/arena.h"
#include "cuda/delta_rule/arguments.h"

namespace deltarelay::cuda {

/// Shorter segments would spend more on summaries, and longer ones leave multiprocessors idle.
inline constexpr int kSegmentTokens = 4096;

struct FixedCuts {
  ChunkSchedule schedule;
  int window = 0;  ///< The tokens of a range, roughly, and at most a segment's. 0 where there are no such cuts.
  int* cuts = nullptr;
};

/// Gives a problem these ranges, if a document may have several segments. Short ones share a range.
FixedCuts plan_fixed_cuts(Problem& problem, int wanted_ranges, Arena& arena);
void write_fixed_cuts(const FixedCuts& arguments, void* stream);

}  // namespace deltarelay::cuda
