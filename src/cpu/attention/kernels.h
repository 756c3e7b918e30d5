#pragma once

#include "cpu/backend.h"
#include "ops/attention_kernels.h"

namespace deltarelay::cpu {

const AttentionKernels& attention_kernels(InstructionSet instruction_set);

}  // namespace deltarelay::cpu
