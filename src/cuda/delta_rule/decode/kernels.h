// Decoding on a GPU. This header needs no CUDA header.
#pragma once

#include "interface/decode_kernels.h"
#include "interface/mixer_kernels.h"

namespace deltarelay::cuda {

const DecodeKernels& decode_kernels();
const MixerKernels& mixer_kernels();

}  // namespace deltarelay::cuda
