// Runs an attention plan. The parameters hold this rank's shard, and no segments.
#pragma once

#include "launch/launcher.h"
#include "parallel/schedule.h"
#include "plan/attention/attention_plan.h"

namespace deltarelay::parallel {

void execute(const Schedules& schedules, const AttentionForwardParams& params, Launcher& launcher);
void execute(const Schedules& schedules, const AttentionBackwardParams& params, Launcher& launcher);

}  // namespace deltarelay::parallel
