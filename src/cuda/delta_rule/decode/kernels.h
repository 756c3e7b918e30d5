// Decoding on a GPU. This header needs no CUDA header.
#pragma once

#include "interface/decode_kernels.h"
#include "interface/mixer_kernels.h"

namespace deltarelay::cuda {

const DecodeKernels& decode_kernels();
const MixerKernels& mixer_kernels();

/// Serves the padding too, and leaves the longer sequences alone.
void decode_short_sequences(const DecodeParams& params, int most_tokens, void* stream);

}  // namespace deltarelay::cuda
