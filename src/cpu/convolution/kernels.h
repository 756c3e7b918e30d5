#pragma once

#include "cpu/instruction_sets.h"
#include "interface/convolution_kernels.h"

namespace deltarelay::cpu {

const ConvolutionKernels& convolution_kernels(InstructionSet instruction_set);

}  // namespace deltarelay::cpu
