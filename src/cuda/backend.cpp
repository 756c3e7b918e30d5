#include "cuda/backend.h"

#include "cuda/families.h"

namespace deltarelay::cuda {
namespace {

/// Chooses by what a forward and its backward have in common: sizes, types and the device.
class FastestKernels final : public DeltaRuleKernels {
 public:
  [[nodiscard]] std::size_t saved_bytes(const DeltaRuleProblem& problem) const override {
    return choose(problem).saved_bytes(problem);
  }
  [[nodiscard]] std::size_t range_summary_bytes(const DeltaRuleProblem& problem) const override {
    return choose(problem).range_summary_bytes(problem);
  }

  [[nodiscard]] std::size_t workspace_bytes(const DeltaRuleForwardParams& params, int threads) const override {
    return choose(params.problem).workspace_bytes(params, threads);
  }
  [[nodiscard]] std::size_t workspace_bytes(const DeltaRuleBackwardParams& params, int threads) const override {
    return choose(params.problem).workspace_bytes(params, threads);
  }
  [[nodiscard]] std::size_t workspace_bytes(const StateSummaryParams& params, int threads) const override {
    return choose(params.problem).workspace_bytes(params, threads);
  }
  [[nodiscard]] std::size_t workspace_bytes(const GradientSummaryParams& params, int threads) const override {
    return choose(params.problem).workspace_bytes(params, threads);
  }

  void run(const DeltaRuleForwardParams& params, const Execution& execution) const override {
    choose(params.problem).run(params, execution);
  }
  void run(const DeltaRuleBackwardParams& params, const Execution& execution) const override {
    choose(params.problem).run(params, execution);
  }
  void run(const StateSummaryParams& params, const Execution& execution) const override {
    choose(params.problem).run(params, execution);
  }
  void run(const GradientSummaryParams& params, const Execution& execution) const override {
    choose(params.problem).run(params, execution);
  }

 private:
  static const DeltaRuleKernels& choose(const DeltaRuleProblem& problem) {
    return hopper::supports(problem) ? hopper::kernels() : general::kernels();
  }
};

}  // namespace

const DeltaRuleKernels& delta_rule_kernels(KernelFamily family) {
  static const FastestKernels fastest;
  return family == KernelFamily::fastest ? fastest : general::kernels();
}

}  // namespace deltarelay::cuda
