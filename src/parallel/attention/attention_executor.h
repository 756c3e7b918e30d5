// Runs an attention plan. The parameters hold this rank's shard, and no segments.
#pragma once

#include "launch/launcher.h"
#include "parallel/context_state.h"
#include "plan/attention/attention_plan.h"

namespace deltarelay::parallel {

/// With `latent`, k and `grad_k` are its tensors as [T, 1, C], and there is no v.
void execute(const ContextState& state, const AttentionForwardParams& params, const LatentKeys* latent,
             Launcher& launcher);
void execute(const ContextState& state, const AttentionBackwardParams& params, const LatentKeys* latent,
             Launcher& launcher);

}  // namespace deltarelay::parallel
