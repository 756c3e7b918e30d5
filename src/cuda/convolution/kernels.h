// The convolution on a GPU. This header needs no CUDA header.
#pragma once

#include "interface/convolution_kernels.h"

namespace deltarelay::cuda {

const ConvolutionKernels& convolution_kernels();

}  // namespace deltarelay::cuda
