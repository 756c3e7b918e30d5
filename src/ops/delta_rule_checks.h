// Validation of the delta-rule calls, and their translation into what the kernels take.
#pragma once

#include <cstdint>
#include <vector>

#include "core/checker.h"
#include "deltarelay/delta_rule.h"
#include "interface/delta_rule_params.h"
#include "ops/documents.h"

namespace deltarelay {

const char* chunk_op_name(const DeltaRuleInputs& inputs);

/// The inputs of a call that have passed validation. Under a context, the problem is this rank's share.
class CheckedInputs {
 public:
  CheckedInputs(const char* op, const DeltaRuleInputs& inputs);
  explicit CheckedInputs(const DeltaRuleForward& call) : CheckedInputs(chunk_op_name(call.inputs), call.inputs) {}
  explicit CheckedInputs(const DeltaRuleBackward& call) : CheckedInputs(chunk_op_name(call.inputs), call.inputs) {}
  explicit CheckedInputs(const StateSummary& call);
  explicit CheckedInputs(const StateGradientSummary& call);
  explicit CheckedInputs(const ChunkTransitions& call);

  // These check the rest of a call. States in the result have one row for each global document.
  [[nodiscard]] DeltaRuleForwardParams params(const DeltaRuleForward& call) const;
  [[nodiscard]] DeltaRuleBackwardParams params(const DeltaRuleBackward& call) const;
  [[nodiscard]] StateSummaryParams params(const StateSummary& call) const;
  [[nodiscard]] GradientSummaryParams params(const StateGradientSummary& call) const;
  /// States of any float type with any number of rows, as [slots, HV, K, V].
  [[nodiscard]] TensorView pool(Argument argument) const;
  [[nodiscard]] TensorView keys_first(const TensorView& states) const;

  [[nodiscard]] const Checker& checker() const { return check_; }
  [[nodiscard]] Argument keys() const { return {"k", inputs_.k}; }
  [[nodiscard]] StateShape state_shape() const;
  [[nodiscard]] std::size_t saved_bytes() const;
  [[nodiscard]] SavedSize saved_size() const;
  [[nodiscard]] const DeltaRuleProblem& problem() const { return problem_; }
  [[nodiscard]] const Documents& documents() const { return documents_; }

 private:
  /// `values` is the argument that has the shape [B, T, HV, V].
  CheckedInputs(const char* op, const DeltaRuleInputs& inputs, Argument values);

  void check_heads(Argument values);
  void check_options();
  void check_gate();
  void check_summary() const;
  void check_states(Argument argument, std::int64_t rows, const char* symbols) const;

  // An absent argument stays absent.
  [[nodiscard]] TensorView state(Argument argument) const;                   // as [N, HV, K, V]
  [[nodiscard]] TensorView per_head(Argument argument, int channels) const;  // as [HV, channels]
  [[nodiscard]] TensorView with_channels(const TensorView& decay) const;     // as [B, T, HV, C]
  [[nodiscard]] TensorView per_head_gradient(Argument gradient, Argument input, int channels) const;

  Checker check_;
  const DeltaRuleInputs& inputs_;
  DeltaRuleProblem problem_;
  TensorView initial_state_;
  Documents documents_;
};

}  // namespace deltarelay
