// How a whole warp arrives at a barrier: its lanes meet, and one arrives for all.
//
// compute-sanitizer's racecheck does not follow the order through that meeting, and would report every other lane. With
// DELTARELAY_RACECHECK=1 each lane arrives for itself, in the same kernels, which makes them slower.
#pragma once

#include <cstdlib>
#include <string_view>

#include "cuda/device/hopper_instructions.cuh"
#include "cuda/device/numbers.cuh"

namespace deltarelay::cuda {

/// What to initialise a barrier with.
DELTARELAY_DEVICE int arrivals_of(int warps) { return warps * arriving_lanes; }

DELTARELAY_DEVICE void arrive_as_warp(PhaseBarrier& barrier) {
  __syncwarp();
  if (lane_index() < arriving_lanes) barrier.arrive();
}

/// Precedes each launch. Every source file has its own `arriving_lanes`, and so its own copy of this function.
static inline void choose_arriving_lanes(void* stream) {
  static const bool all = [] {
    const char* value = std::getenv("DELTARELAY_RACECHECK");
    return value != nullptr && std::string_view(value) == "1";
  }();
  if (all) set_constant(address_of_arriving_lanes(), kWarp, stream);
}

}  // namespace deltarelay::cuda
