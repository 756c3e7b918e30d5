// The forward on a pool. It has kernels of its own, since moving the pool's states takes registers.
#include "cuda/delta_rule/general/forward_step.cuh"

namespace deltarelay::cuda::general {

template <class E, int kKeyTiles>
struct PrefillScan : ForwardScan<E, kKeyTiles> {
  static constexpr bool kPooled = true;
};

void scan_prefill(const ScanArguments& arguments, void* stream) { launch_scan<PrefillScan>(arguments, stream); }

}  // namespace deltarelay::cuda::general
