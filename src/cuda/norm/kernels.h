// This header needs no CUDA header.
#pragma once

#include "interface/norm_kernels.h"

namespace deltarelay::cuda {

const NormKernels& norm_kernels();

}  // namespace deltarelay::cuda
