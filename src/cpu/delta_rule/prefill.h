#pragma once

#include "cpu/delta_rule/tasks.h"
#include "interface/prefill_kernels.h"

namespace deltarelay::cpu {

/// One task of a prefill: the forward, from stop to stop.
void prefill_chain(const TargetKernels& target, const PrefillParams& params, const ChainTask& task, Buffer scratch);

}  // namespace deltarelay::cpu
