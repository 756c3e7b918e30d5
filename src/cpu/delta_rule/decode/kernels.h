#pragma once

#include "cpu/instruction_sets.h"
#include "interface/decode_kernels.h"

namespace deltarelay::cpu {

const DecodeKernels& decode_kernels(InstructionSet instruction_set);

}  // namespace deltarelay::cpu
