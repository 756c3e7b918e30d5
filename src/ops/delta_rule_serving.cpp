// The recurrence's decoding, and its prefill on a pool.
#include <optional>

#include "deltarelay/serving.h"
#include "ops/delta_rule_checks.h"
#include "ops/serving_params.h"
#include "ops/slots.h"
#include "ops/split_prefill.h"

namespace deltarelay {
namespace {

const char* op_name(const DeltaRuleInputs& inputs, Phase phase) {
  if (phase == Phase::prefill) return chunk_op_name(inputs);
  return inputs.options.rule == DeltaRule::kda ? "fused_recurrent_kda" : "fused_recurrent_gated_delta_rule";
}

/// A call whose inputs have passed validation.
class Serving {
 public:
  explicit Serving(const DeltaRuleDecode& call) : Serving(call.inputs, call.slots, Phase::decode) {}
  explicit Serving(const DeltaRulePrefill& call) : Serving(call.inputs, call.slots, Phase::prefill) {}

  [[nodiscard]] const CheckedInputs& inputs() const { return checked_; }

  [[nodiscard]] DecodeParams params(const DeltaRuleDecode& call) const {
    if (pool_.present() && call.final_state.present()) {
      checked_.checker().fail("final_state must be absent with state_indices, got a tensor");
    }
    const DeltaRuleForwardParams forward = checked_forward(call.output, call.final_state);
    return {.problem = forward.problem,
            .sequences = sequences_,
            .source = pool_.present() ? pool_ : forward.initial_state.rows,
            .destination = pool_.present() ? pool_ : forward.final_state.rows,
            .output = forward.output,
            .options = options_};
  }

  /// Checks the rest of the call, and returns the function that issues its steps.
  [[nodiscard]] auto steps(const DeltaRuleDecode& call) const {
    return [this, checked = params(call)](Launcher& launcher) {
      DecodeParams params = checked;
      params.sequences = on_device(launcher);
      params.problem.cu_seqlens = params.sequences.cu_seqlens;
      launcher.run(params);
    };
  }

  [[nodiscard]] auto steps(const DeltaRulePrefill& call) const {
    return [this, &call, checked = checked_forward(call.output, {})](Launcher& launcher) {
      if (split_) return issue_split(call, launcher);
      PrefillParams params{checked.problem, on_device(launcher), options_, pool_, checked.output};
      params.problem.cu_seqlens = params.sequences.cu_seqlens;
      launcher.run(params);
    };
  }

 private:
  Serving(const DeltaRuleInputs& inputs, const Slots& slots, Phase phase)
      : inputs_(without_pool(Checker(op_name(inputs, phase)), inputs,
                             phase == Phase::prefill || slots.state_indices.present(), phase)),
        checked_(op_name(inputs, phase), inputs_),
        stop_states_(stop_states(slots).name) {
    const Argument pool{"initial_state", slots.state_indices.present() ? inputs.initial_state : pool_};
    if (slots.state_indices.present()) pool_ = checked_.pool(pool);
    if (inputs.context != nullptr) {
      split_.emplace(checked_.checker(), checked_.keys(), checked_.documents(), slots, Pool{pool});
      return;
    }
    const CheckedSlots served =
        checked_slots(checked_.checker(), checked_.keys(), checked_.documents(), slots, {pool}, phase);
    sequences_ = served.sequences;
    options_ = served.options;
    options_.stop_states = checked_.keys_first(options_.stop_states);
  }

  [[nodiscard]] DeltaRuleForwardParams checked_forward(const TensorView& output, const TensorView& final_state) const {
    checked_.checker().writable(
        {{"initial_state", pool_}, {stop_states_, options_.stop_states}},
        {{"output", output}, {"q", inputs_.q}, checked_.keys(), {"v", inputs_.v}, {"g", inputs_.g}});
    return checked_.params(DeltaRuleForward{.output = output, .final_state = final_state});
  }

  void issue_split(const DeltaRulePrefill& call, Launcher& launcher) const {
    const TensorView& pool = call.inputs.initial_state;
    TensorView model = resized(pool, 0, checked_.documents().state_rows);
    model.dtype = DType::float32;
    const auto keys_first = [&](const TensorView& states) { return checked_.keys_first(states); };
    split_->issue(DeltaRuleForward{.inputs = inputs_, .output = call.output}, model, pool, call.output, keys_first,
                  launcher);
  }

  Sequences on_device(Launcher& launcher) const { return with_boundaries(sequences_, checked_.documents(), launcher); }

  DeltaRuleInputs inputs_;
  CheckedInputs checked_;
  const char* stop_states_;
  TensorView pool_;  // [slots, HV, K, V]
  Sequences sequences_;
  SlotOptions options_;
  std::optional<SplitSlots> split_;  // Under a context, instead of the two above.
};

template <class Call>
std::size_t measure_serving(const Call& call, int threads) {
  const Serving op(call);
  return Launcher::workspace_bytes(op.inputs().checker(), op.inputs().keys(), threads, op.steps(call));
}

template <class Call>
void launch_serving(const Call& call, const Execution& execution) {
  const Serving op(call);
  Launcher::launch(op.inputs().checker(), op.inputs().keys(), execution, op.steps(call));
}

}  // namespace

DecodeParams params_of(const DeltaRuleDecode& call) { return Serving(call).params(call); }

StateShape state_shape(const DeltaRuleDecode& call) { return Serving(call).inputs().state_shape(); }

std::size_t workspace_bytes(const DeltaRuleDecode& call, int threads) { return measure_serving(call, threads); }
std::size_t workspace_bytes(const DeltaRulePrefill& call, int threads) { return measure_serving(call, threads); }

void run(const DeltaRuleDecode& call, const Execution& execution) { launch_serving(call, execution); }
void run(const DeltaRulePrefill& call, const Execution& execution) { launch_serving(call, execution); }

}  // namespace deltarelay
