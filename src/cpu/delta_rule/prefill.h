#pragma once

#include "cpu/delta_rule/tasks.h"
#include "interface/prefill_params.h"

namespace deltarelay::cpu {

/// One task of a prefill: the forward, from stop to stop. `carried_states` is scratch memory for each sequence.
void prefill_chain(const TargetKernels& target, const TensorView& carried_states, const PrefillParams& params,
                   const ChainTask& task, Buffer scratch);

}  // namespace deltarelay::cpu
