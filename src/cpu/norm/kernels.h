#pragma once

#include "cpu/instruction_sets.h"
#include "interface/norm_kernels.h"

namespace deltarelay::cpu {

const NormKernels& norm_kernels(InstructionSet instruction_set);

}  // namespace deltarelay::cpu
