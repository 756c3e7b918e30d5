// This header needs no CUDA header.
#pragma once

#include "interface/logprobs_kernels.h"

namespace deltarelay::cuda {

const LogprobsKernels& logprobs_kernels();

}  // namespace deltarelay::cuda
