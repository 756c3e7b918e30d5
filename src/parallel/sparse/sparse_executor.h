// Runs a pass of sparse attention under a context.
#pragma once

#include "launch/launcher.h"
#include "parallel/context_state.h"
#include "parallel/sparse/operands.h"

namespace deltarelay::parallel {

/// `params` are those of any of the five passes, with this rank's tokens and without segments.
template <class Params>
void execute_sparse(const ContextState& state, const Params& params, Launcher& launcher);

}  // namespace deltarelay::parallel
