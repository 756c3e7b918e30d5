// Runs an attention plan. The parameters hold this rank's shard, and no segments.
#pragma once

#include "launch/launcher.h"
#include "parallel/context_state.h"
#include "plan/attention/attention_plan.h"

namespace deltarelay::parallel {

void execute(const ContextState& state, const AttentionForwardParams& params, Launcher& launcher);
void execute(const ContextState& state, const AttentionBackwardParams& params, Launcher& launcher);

}  // namespace deltarelay::parallel
