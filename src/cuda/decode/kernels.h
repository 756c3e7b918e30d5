// Decoding on a GPU. This header needs no CUDA header.
#pragma once

#include "ops/decode_kernels.h"

namespace deltarelay::cuda {

const DecodeKernels& decode_kernels();

}  // namespace deltarelay::cuda
