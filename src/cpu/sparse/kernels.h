#pragma once

#include "cpu/instruction_sets.h"
#include "interface/sparse_kernels.h"

namespace deltarelay::cpu {

SparseKernels sparse_kernels(InstructionSet instruction_set);

}  // namespace deltarelay::cpu
