// Ulysses: the ranks of a group trade tokens for heads, run the state method across the groups, and trade back.
#pragma once

#include <cstddef>

#include "interface/delta_rule_params.h"
#include "launch/launcher.h"
#include "parallel/placement.h"

namespace deltarelay::parallel {

/// A forward keeps its traded inputs, so that the backward need not send them again.
std::size_t saved_bytes_with_split_heads(const Placement& placement, const DeltaRuleProblem& problem,
                                         const DeltaRuleKernels& kernels);

// As `execute`, for a placement with a `head_split`.
void execute_with_split_heads(const Placement& placement, const DeltaRuleForwardParams& params, Launcher& launcher);
void execute_with_split_heads(const Placement& placement, const DeltaRuleBackwardParams& params, Launcher& launcher);

}  // namespace deltarelay::parallel
