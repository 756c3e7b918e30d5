#include <algorithm>

#include "cuda/delta_rule/fixed_cuts.h"
#include "cuda/delta_rule/schedule.cuh"
#include "cuda/device/launch.cuh"

namespace deltarelay::cuda {
namespace {

/// The slot of the first segment that begins at or after a token.
DELTARELAY_DEVICE int segment_from(const ChunkSchedule& schedule, int token) {
  int document = 0;
  for (int end = schedule.documents; end - document > 1;) {
    const int middle = document + (end - document) / 2;
    (document_begin(schedule, middle) <= token ? document : end) = middle;
  }
  const int segments = (max(token - document_begin(schedule, document), 0) + kSegmentTokens - 1) / kSegmentTokens;
  const Slots slots = slots_of(schedule, document);
  const int slot = slots.begin + segments * (kSegmentTokens / kChunk);
  return slot < slots.end ? slot : document_begin(schedule, document + 1) / kChunk + document + 1;
}

/// A range begins with the first segment of each window. A segment that continues a document is the first of its
/// window, since the one before it is whole. The fold joins only neighbours, so empty ranges go to the end.
__global__ void __launch_bounds__(kWarp) fixed_cut_kernel(const __grid_constant__ FixedCuts arguments) {
  const ChunkSchedule& schedule = arguments.schedule;
  const auto cut_of = [&](int window) { return window == 0 ? 0 : segment_from(schedule, window * arguments.window); };
  int count = 0;
  for (int window = lane_index(); window - lane_index() < schedule.ranges; window += kWarp) {
    const int own = min(window, schedule.ranges - 1);
    const int cut = cut_of(own);
    const bool is_new = window == own && (window == 0 || cut != cut_of(window - 1));
    const uint32_t lanes = __ballot_sync(kAllLanes, is_new);
    if (is_new) arguments.cuts[count + __popc(lanes & ((1U << lane_index()) - 1))] = cut;
    count += __popc(lanes);
  }
  for (int range = count + lane_index(); range <= schedule.ranges; range += kWarp)
    arguments.cuts[range] = schedule.slots;
}

}  // namespace

FixedCuts plan_fixed_cuts(Problem& problem, int wanted_ranges, Arena& arena) {
  ChunkSchedule& schedule = problem.schedule;
  if (schedule.row_tokens <= kSegmentTokens || schedule.documents == 0) return {};
  const int fewest = (problem.tokens + kSegmentTokens - 1) / kSegmentTokens;
  const int windows = std::clamp(std::min(wanted_ranges, schedule.slots), fewest, fewest + schedule.documents - 1);
  const int window = (problem.tokens + windows - 1) / windows;
  schedule.uncut = false;
  schedule.set_ranges((problem.tokens + window - 1) / window);
  int* cuts = arena.take<int>(schedule.ranges + 1);
  schedule.cuts = cuts;
  return {schedule, window, cuts};
}

void write_fixed_cuts(const FixedCuts& arguments, void* stream) {
  if (arguments.window > 0) launch(fixed_cut_kernel, {1, kWarp, 0}, arguments, stream);
}

}  // namespace deltarelay::cuda
