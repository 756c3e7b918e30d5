// What the families of kernels share on the host: how many ranges to cut, and the memory that joins them.
#pragma once

#include <cstddef>

#include "core/arena.h"
#include "cuda/delta_rule/arguments.h"
#include "cuda/delta_rule/reductions.h"
#include "cuda/runtime.h"
#include "interface/delta_rule_params.h"

namespace deltarelay::cuda {

/// The number of ranges that should finish first, where `blocks_per_range` blocks walk each and `resident_blocks` run
/// at once. It depends on sizes alone.
int choose_ranges(const Problem& problem, int blocks_per_range, int resident_blocks);

/// Where each range has whole rows of a dense batch, the schedule becomes `uncut`, which spares the summaries and the
/// fold.
void set_ranges(Problem& problem, const DeltaRuleProblem& source, int ranges);

StateTensor take_states(const Problem& problem, int count, int columns, Arena& arena);

std::size_t range_summary_bytes(const Problem& problem, const DeltaRuleProblem& source, int parts);

/// For every family. None has more than two resident blocks for each multiprocessor, or one and four parts.
std::size_t most_cut_bytes(const DeltaRuleProblem& source);

/// For a scan: room for the summaries of the pieces that leave a range, unless they stand `ready`. Each range is
/// summarised in `parts`.
FoldArguments plan_scan(const Problem& problem, const DeltaRuleProblem& source, Flow flow, const StateRows& inflow,
                        const StateRows& outflow, Arena& arena, const Buffer& ready = {}, int parts = 1);

/// For the summaries of whole documents. `parts` counts only where a scan shares them.
FoldArguments plan_summary(const Problem& problem, const DeltaRuleProblem& source, Flow flow, const TensorView& offset,
                           const TensorView& transition, Arena& arena, const SharedSummary& shared = {}, int parts = 1);

/// For a scan whose operands have the type `operands`. A forward has no gradients.
PeakArguments plan_peaks(const Problem& problem, DType operands, const StateRows& initial_state, Arena& arena,
                         const TokenTensor& grad_output = {}, const StateRows& grad_final_state = {});

/// The gradients, with room for `shares` shares of `channels` channels if those of the gate's parameters are wanted.
Gradients plan_gradients(const DeltaRuleBackwardParams& params, int shares, int channels, Arena& arena,
                         ParameterArguments& parameters);

inline void clear_shares(const Gradients& gradients, const ParameterArguments& parameters, void* stream) {
  fill_zero(gradients.a_log_shares, 2 * sizeof(float) * parameters.shares * parameters.heads * parameters.channels,
            stream);
}

/// For a family with a `plan(params, arena)` for each kind of parameters, which lays the workspace out and returns
/// something to `run(stream)`.
template <class Plans>
struct Planned : Plans {
  template <class Params>
  static std::size_t workspace_bytes(const Params& params) {
    Arena arena;
    Plans::plan(params, arena);
    return arena.bytes();
  }

  template <class Params>
  static void run(const Params& params, const Execution& execution) {
    const DeviceGuard guard(params.problem.k.device.index);
    Arena arena(execution.workspace);
    Plans::plan(params, arena).run(execution.stream);
  }
};

}  // namespace deltarelay::cuda
