// The barrier among the blocks of a cluster, from sm_90 on. The tests replace this header to run kernels on the host.
#pragma once

#include "cuda/device/instructions.cuh"

namespace deltarelay::cuda {

/// It orders no access to memory, so it only tells of loads whose values have been used.
DELTARELAY_DEVICE void arrive_in_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#endif
}

DELTARELAY_DEVICE void wait_for_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

}  // namespace deltarelay::cuda
