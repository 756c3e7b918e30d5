#pragma once

#include <cstdint>
#include <vector>

#include "interface/delta_rule_kernels.h"
#include "interface/tensor_kernels.h"

namespace deltarelay::cpu {

enum class InstructionSet : std::uint8_t { portable, avx2, avx512 };

/// The sets that this build holds and this processor runs, the widest last.
std::vector<InstructionSet> supported_instruction_sets();

/// What one set saves for the backward, any other can read.
const DeltaRuleKernels& delta_rule_kernels(InstructionSet instruction_set);
const TensorKernels& tensor_kernels(InstructionSet instruction_set);

}  // namespace deltarelay::cpu
