// Stands in for src/cuda/device/cluster.cuh. Blocks run one after another, so only a cluster's last finds that all have
// arrived.
#pragma once

namespace deltarelay::cuda {

inline void arrive_in_cluster() {}
inline void wait_for_cluster() {}

}  // namespace deltarelay::cuda
