// Runs a rank's plan, and then the kernels on its pieces.
#pragma once

#include <cstddef>

#include "interface/delta_rule_params.h"
#include "launch/launcher.h"
#include "parallel/placement.h"

namespace deltarelay::parallel {

/// What the plan keeps at the start of a call's saved buffer. The kernels get the rest.
std::size_t saved_slot_bytes(const Placement& placement, const DeltaRuleProblem& problem);

// The problem's documents are this rank's pieces, while the states have a row for each global document.
void execute(const Placement& placement, const DeltaRuleForwardParams& params, Launcher& launcher);
void execute(const Placement& placement, const DeltaRuleBackwardParams& params, Launcher& launcher);

}  // namespace deltarelay::parallel
