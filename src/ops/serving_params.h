// What a decoding call would give its kernel. These check the call. Boundaries on the host are left out.
#pragma once

#include "deltarelay/serving.h"
#include "interface/convolution_kernels.h"
#include "interface/decode_kernels.h"

namespace deltarelay {

ConvolutionUpdateParams params_of(const ConvolutionUpdate& call);
DecodeParams params_of(const DeltaRuleDecode& call);

}  // namespace deltarelay
