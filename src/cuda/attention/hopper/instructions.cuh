// The sm_90a instructions that only attention needs. The tests replace this header to run kernels on the host.
#pragma once

#include "cuda/device/hopper_instructions.cuh"

namespace deltarelay::cuda::attention {

/// A barrier between two warpgroups, of which one only signals and the other waits.
DELTARELAY_DEVICE void signal_warpgroup(int barrier) { asm volatile("bar.arrive %0, 256;" ::"r"(barrier) : "memory"); }
DELTARELAY_DEVICE void await_warpgroup(int barrier) { sync_barrier(barrier, 256); }

/// Returns the counter's value before.
DELTARELAY_DEVICE int draw_number(int* counter) { return atomicAdd(counter, 1); }

/// As `store_bytes_async`, but adds float32 values.
DELTARELAY_DEVICE void add_floats_async(float* destination, const float* source, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               :
               : "l"(destination), "r"(shared_address(source)), "r"(bytes)
               : "memory");
}

}  // namespace deltarelay::cuda::attention
