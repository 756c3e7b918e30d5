// Decoding on a GPU. This header needs no CUDA header.
#pragma once

#include "interface/decode_kernels.h"

namespace deltarelay::cuda {

const DecodeKernels& decode_kernels();

}  // namespace deltarelay::cuda
