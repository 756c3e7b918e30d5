#include "deltarelay/delta_rule.h"

#include "deltarelay/context.h"
#include "ops/comparison.h"
#include "ops/delta_rule_checks.h"
#include "ops/staging.h"
#include "parallel/delta_rule/executor.h"
#include "parallel/delta_rule/ulysses.h"

namespace deltarelay {
namespace {

void stage(DeltaRuleForwardParams& params, Staging& staging) { staging.output(params.output); }

void stage(DeltaRuleBackwardParams& params, Staging& staging) {
  staging.incoming_gradient(params.grad_output);
  for (TensorView* view : {&params.grad_q, &params.grad_k, &params.grad_v, &params.grad_g, &params.grad_beta}) {
    staging.output(*view);
  }
}

template <class Params>
void run_on_shard(Params& params, const Documents& documents, Launcher& launcher) {
  DeltaRuleProblem& problem = params.problem;
  Staging staging(documents, launcher);
  for (TensorView* view : {&problem.q, &problem.k, &problem.v, &problem.g, &problem.beta}) staging.input(*view);
  stage(params, staging);
  if (documents.placement->head_split == nullptr) {
    parallel::execute(*documents.placement, params, launcher);
  } else {
    parallel::execute_with_split_heads(*documents.placement, params, launcher);
  }
  staging.finish();
}

/// Checks the rest of a call, and returns the function that issues its steps.
template <class Call>
auto steps_of(const Call& call, const CheckedInputs& inputs) {
  return [&documents = inputs.documents(), checked = inputs.params(call)](Launcher& launcher) {
    auto params = checked;
    if (!documents.host_boundaries.empty()) params.problem.cu_seqlens = launcher.upload(documents.host_boundaries);
    if constexpr (requires { params.saved; }) {  // Only a forward or a backward can have a context.
      if (documents.placement != nullptr) return run_on_shard(params, documents, launcher);
    }
    launcher.run(params);
  };
}

/// What the messages of a call under a context depend on. `states` are those that it may read and write.
std::vector<std::int64_t> signature_of(const CheckedInputs& inputs, const std::array<TensorView, 2>& states) {
  const DeltaRuleProblem& problem = inputs.problem();
  std::vector<std::int64_t> signature{inputs.documents().state_rows, problem.value_heads, problem.key_dim,
                                      problem.value_dim};
  if (inputs.documents().placement->head_split != nullptr) {
    signature.insert(signature.end(), {problem.key_heads, states[0].present(), states[1].present()});
    for (const TensorView* view : {&problem.k, &problem.g, &problem.beta})
      signature.push_back(static_cast<int>(view->dtype));
  }
  return signature;
}

std::vector<std::int64_t> signature_of(const DeltaRuleForward& call, const CheckedInputs& inputs) {
  return signature_of(inputs, {call.inputs.initial_state, call.final_state});
}

std::vector<std::int64_t> signature_of(const DeltaRuleBackward& call, const CheckedInputs& inputs) {
  return backward_of(signature_of(inputs, {call.grad_final_state, call.grad_initial_state}));
}

template <class Call>
std::size_t measure_delta_rule(const Call& call, int threads) {
  const CheckedInputs inputs(call);
  return Launcher::workspace_bytes(inputs.checker(), inputs.keys(), threads, steps_of(call, inputs));
}

template <class Call>
void launch_delta_rule(const Call& call, const Execution& execution) {
  const CheckedInputs inputs(call);
  Launcher::launch(inputs.checker(), inputs.keys(), execution, steps_of(call, inputs));
}

/// For a call that may have a context.
template <class Call>
void launch_together(const Call& call, const Execution& execution) {
  if (call.inputs.context == nullptr) return launch_delta_rule(call, execution);
  const CheckedInputs inputs(call);
  Launcher::launch(inputs.checker(), inputs.keys(), execution,
                   agreed(inputs.checker(), call.inputs.context, signature_of(call, inputs), steps_of(call, inputs)));
}

}  // namespace

StateShape state_shape(const DeltaRuleForward& call) { return CheckedInputs(call).state_shape(); }
StateShape state_shape(const StateSummary& call) { return CheckedInputs(call).state_shape(); }
StateShape state_shape(const StateGradientSummary& call) { return CheckedInputs(call).state_shape(); }

std::size_t saved_bytes(const DeltaRuleForward& call) { return CheckedInputs(call).saved_bytes(); }
SavedSize saved_size(const DeltaRuleForward& call) { return CheckedInputs(call).saved_size(); }

std::size_t workspace_bytes(const DeltaRuleForward& call, int threads) { return measure_delta_rule(call, threads); }
std::size_t workspace_bytes(const DeltaRuleBackward& call, int threads) { return measure_delta_rule(call, threads); }
std::size_t workspace_bytes(const StateSummary& call, int threads) { return measure_delta_rule(call, threads); }
std::size_t workspace_bytes(const StateGradientSummary& call, int threads) { return measure_delta_rule(call, threads); }

void run(const DeltaRuleForward& call, const Execution& execution) { launch_together(call, execution); }
void run(const DeltaRuleBackward& call, const Execution& execution) { launch_together(call, execution); }
void run(const StateSummary& call, const Execution& execution) { launch_delta_rule(call, execution); }
void run(const StateGradientSummary& call, const Execution& execution) { launch_delta_rule(call, execution); }

}  // namespace deltarelay
