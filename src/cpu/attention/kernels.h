#pragma once

#include <memory>

#include "cpu/attention/tasks.h"
#include "cpu/instruction_sets.h"
#include "interface/attention_kernels.h"

namespace deltarelay::cpu {

const AttentionKernels& attention_kernels(InstructionSet instruction_set);

namespace attention {
/// The same over any table, such as one that a test has compiled.
std::unique_ptr<AttentionKernels> threaded(const TargetKernels& target);
}  // namespace attention

}  // namespace deltarelay::cpu
