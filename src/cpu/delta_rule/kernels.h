#pragma once

#include <cstddef>

#include "cpu/delta_rule/tasks.h"
#include "cpu/instruction_sets.h"
#include "interface/delta_rule_kernels.h"

namespace deltarelay::cpu {

/// What one set saves for the backward, any other can read.
const DeltaRuleKernels& delta_rule_kernels(InstructionSet instruction_set);

/// Lays out the workspace and spreads the kernels of one instruction set over threads.
class CpuDeltaRuleKernels final : public DeltaRuleKernels {
 public:
  explicit CpuDeltaRuleKernels(const TargetKernels& target) : target_(target) {}

  [[nodiscard]] std::size_t saved_bytes(const DeltaRuleProblem& problem) const override;
  [[nodiscard]] SavedSize saved_size(const DeltaRuleProblem& problem) const override;

  [[nodiscard]] std::size_t workspace_bytes(const DeltaRuleForwardParams& params, int threads) const override;
  [[nodiscard]] std::size_t workspace_bytes(const DeltaRuleBackwardParams& params, int threads) const override;
  [[nodiscard]] std::size_t workspace_bytes(const StateSummaryParams& params, int threads) const override;
  [[nodiscard]] std::size_t workspace_bytes(const GradientSummaryParams& params, int threads) const override;
  [[nodiscard]] std::size_t workspace_bytes(const PrefillParams& params, int threads) const override;

  void run(const DeltaRuleForwardParams& params, const Execution& execution) const override;
  void run(const DeltaRuleBackwardParams& params, const Execution& execution) const override;
  void run(const StateSummaryParams& params, const Execution& execution) const override;
  void run(const GradientSummaryParams& params, const Execution& execution) const override;
  void run(const PrefillParams& params, const Execution& execution) const override;

 private:
  const TargetKernels& target_;
};

}  // namespace deltarelay::cpu
