#include "cuda/delta_rule/general/forward_step.cuh"

namespace deltarelay::cuda::general {

void scan_forward(const ScanArguments& arguments, void* stream) { launch_scan<ForwardScan>(arguments, stream); }

}  // namespace deltarelay::cuda::general
