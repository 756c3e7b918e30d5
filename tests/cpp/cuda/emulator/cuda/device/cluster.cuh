// Stands in for src/cuda/device/cluster.cuh. Beyond two, a cluster's blocks run one after another, so only its last
// finds that all have arrived.
#pragma once

#include "machine.h"

namespace deltarelay::cuda {

inline void arrive_in_cluster() { emulator::arrive_in_pair(); }
inline void wait_for_cluster() { emulator::wait_for_pair(); }

}  // namespace deltarelay::cuda
