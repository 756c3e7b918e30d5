// What the families of kernels share on the host: how many ranges to cut, and the memory that joins them.
#pragma once

#include <cstddef>

#include "core/arena.h"
#include "cuda/delta_rule/arguments.h"
#include "cuda/delta_rule/reductions.h"
#include "cuda/runtime.h"
#include "ops/kernels.h"

namespace deltarelay::cuda {

/// The number of ranges that should finish first, where `blocks_per_range` blocks walk each and `resident_blocks` run
/// at once. It depends on sizes alone.
int choose_ranges(const Problem& problem, int blocks_per_range, int resident_blocks);

std::size_t range_summary_bytes(const Problem& problem, const DeltaRuleProblem& source, int parts);

/// For a scan: room for the summaries of the pieces that leave a range, unless they stand `ready`. Each range is
/// summarised in `parts`.
FoldArguments plan_scan(const Problem& problem, const DeltaRuleProblem& source, Flow flow, const StateRows& inflow,
                        const StateRows& outflow, Arena& arena, const Buffer& ready = {}, int parts = 1);

/// For the summaries of whole documents.
FoldArguments plan_summary(const Problem& problem, const DeltaRuleProblem& source, Flow flow, const TensorView& offset,
                           const TensorView& transition, Arena& arena, const SharedSummary& shared = {}, int parts = 1);

/// The gradients, with room for `shares` shares of `channels` channels if those of the gate's parameters are wanted.
Gradients plan_gradients(const DeltaRuleBackwardParams& params, int shares, int channels, Arena& arena,
                         ParameterArguments& parameters);

inline void clear_shares(const Gradients& gradients, const ParameterArguments& parameters, void* stream) {
  fill_zero(gradients.a_log_shares, 2 * sizeof(float) * parameters.shares * parameters.heads * parameters.channels,
            stream);
}

/// Kernels from a `Family` with `saved_bytes(problem)`, `range_summary_bytes(problem)` and, for each kind of parameters, a `plan(params, arena)` that
/// lays the workspace out and returns something to `run(stream)`.
template <class Family>
class PlannedKernels final : public DeltaRuleKernels {
 public:
  [[nodiscard]] std::size_t saved_bytes(const DeltaRuleProblem& problem) const override {
    return Family::saved_bytes(problem);
  }
  [[nodiscard]] std::size_t range_summary_bytes(const DeltaRuleProblem& problem) const override {
    return Family::range_summary_bytes(problem);
  }

  [[nodiscard]] std::size_t workspace_bytes(const DeltaRuleForwardParams& params, int /*threads*/) const override {
    return measure(params);
  }
  [[nodiscard]] std::size_t workspace_bytes(const DeltaRuleBackwardParams& params, int /*threads*/) const override {
    return measure(params);
  }
  [[nodiscard]] std::size_t workspace_bytes(const StateSummaryParams& params, int /*threads*/) const override {
    return measure(params);
  }
  [[nodiscard]] std::size_t workspace_bytes(const GradientSummaryParams& params, int /*threads*/) const override {
    return measure(params);
  }

  void run(const DeltaRuleForwardParams& params, const Execution& execution) const override {
    execute(params, execution);
  }
  void run(const DeltaRuleBackwardParams& params, const Execution& execution) const override {
    execute(params, execution);
  }
  void run(const StateSummaryParams& params, const Execution& execution) const override { execute(params, execution); }
  void run(const GradientSummaryParams& params, const Execution& execution) const override {
    execute(params, execution);
  }

 private:
  template <class Params>
  static std::size_t measure(const Params& params) {
    Arena arena;
    Family::plan(params, arena);
    return arena.bytes();
  }

  template <class Params>
  static void execute(const Params& params, const Execution& execution) {
    const DeviceGuard guard(params.problem.k.device.index);
    Arena arena(execution.workspace);
    Family::plan(params, arena).run(execution.stream);
  }
};

}  // namespace deltarelay::cuda
