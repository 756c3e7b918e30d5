// The convolution through the slots of a pool. This header needs no CUDA header.
#pragma once

#include "interface/convolution_kernels.h"

namespace deltarelay::cuda::convolution {

void update_slots(const ConvolutionUpdateParams& params, void* stream);

}  // namespace deltarelay::cuda::convolution
