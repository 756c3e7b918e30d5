// Stands in for src/cuda/attention/hopper/instructions.cuh.
#pragma once

#include "cuda/device/hopper_instructions.cuh"

namespace deltarelay::cuda::attention {

inline void signal_warpgroup(int barrier) { emulator::signal_handover(barrier); }
inline void await_warpgroup(int barrier) { emulator::await_handover(barrier); }

inline int draw_number(int* counter) { return (*counter)++; }

inline void add_floats_async(float* destination, const float* source, int bytes) {
  check_bulk(source, destination, bytes);
  emulator::defer(emulator::Queue::stores, [=] {
    for (int index = 0; index < bytes / 4; ++index) destination[index] += source[index];
  });
}

}  // namespace deltarelay::cuda::attention
