#pragma once

#include "cpu/backend.h"
#include "interface/decode_kernels.h"

namespace deltarelay::cpu {

const DecodeKernels& decode_kernels(InstructionSet instruction_set);

}  // namespace deltarelay::cpu
