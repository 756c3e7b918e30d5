#pragma once

#include "cpu/instruction_sets.h"
#include "interface/logprobs_kernels.h"

namespace deltarelay::cpu {

const LogprobsKernels& logprobs_kernels(InstructionSet instruction_set);

}  // namespace deltarelay::cpu
