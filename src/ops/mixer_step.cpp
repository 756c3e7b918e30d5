// The mixer's decoding step: one kernel where the back end has one for the call, and otherwise a chain of the three
// ops.
#include <algorithm>

#include "deltarelay/mixer.h"
#include "launch/launcher.h"
#include "ops/mixer_parts.h"
#include "ops/serving_params.h"

namespace deltarelay {
namespace {

class SteppingMixer {
 public:
  explicit SteppingMixer(const MixerStep& call) : call_(call), parts_("delta_mixer_step", call.inputs) {
    const Checker& check = parts_.checker();
    const MixerInputs& inputs = call.inputs;
    const Slots& slots = call.slots;
    check.tensor({"state_indices", slots.state_indices});
    for (const auto& [name, view] :
         {Argument{"draft_states", slots.draft_states}, {"draft_parents", slots.draft_parents}}) {
      if (view.present()) check.fail(name, " must be absent, got a tensor");
    }
    if (rolls() && !slots.num_accepted_tokens.present()) {
      check.fail("num_accepted_tokens must come with history_first and state_indices [N, S], got none");
    }
    check.like({"output", call.output}, {"gate", inputs.gate});
    const Argument states{"initial_state", inputs.initial_state};
    const Argument windows{"initial_conv_state", inputs.initial_conv_state};
    check.tensor(states);
    check.tensor(windows);
    if (rolls() && windows.view.dims == 3 && inputs.conv_weight.dims == 2) {
      const std::int64_t columns = inputs.conv_weight.shape[1] - 2 + slots.state_indices.shape[1];
      if (windows.view.shape[2] < columns) {
        check.fail("initial_conv_state must have at least W - 2 + S = ", columns, " columns, got ",
                   windows.view.shape[2]);
      }
    }
    check.writable({{"output", call.output}, states, windows},
                   {{"qkv", inputs.qkv}, {"g", inputs.g}, {"beta", inputs.beta}, {"gate", inputs.gate}});
  }

  /// Calls `use(check, model, steps)`.
  template <class Use>
  [[nodiscard]] auto with_steps(int threads, Use use) const {
    Arena rehearsal = unallocated(2);
    const TensorView mixed = rehearsal.take_like(call_.inputs.qkv);
    const MixerStepParams params{.convolution = parts_.asked(convolution(mixed), kParams),
                                 .recurrence = parts_.asked(recurrence(mixed), kParams),
                                 .norm = norm().inputs,
                                 .most_tokens = most_tokens()};
    const auto bytes_of = [&](const auto& link) {
      return parts_.asked(link, [&](const auto& own) { return workspace_bytes(own, threads); });
    };
    const std::size_t norm_bytes = bytes_of(norm());
    const bool on_device = call_.inputs.cu_seqlens.present() == params.recurrence.sequences.packed();
    const auto steps = [&](Launcher& launcher) {
      if (on_device && launcher.fuses(params)) return launcher.run(params);
      const TensorView between = launcher.take_like(call_.inputs.qkv);
      const std::size_t bytes = std::max({bytes_of(convolution(mixed)), bytes_of(recurrence(mixed)), norm_bytes});
      const Execution execution{launcher.arena().take_buffer(bytes), launcher.stream(), threads};
      if (!launcher.live()) return;
      run(convolution(between), execution);
      run(recurrence(between), execution);
      run(norm(), execution);
    };
    return use(parts_.checker(), {"qkv", call_.inputs.qkv}, steps);
  }

 private:
  static constexpr auto kParams = [](const auto& link) { return params_of(link); };

  [[nodiscard]] bool has_drafts() const { return call_.slots.state_indices.dims == 2; }
  [[nodiscard]] bool rolls() const { return has_drafts() && call_.slots.history_first.value_or(false); }

  /// 0 where only the boundaries say.
  [[nodiscard]] std::int64_t most_tokens() const {
    if (!call_.inputs.cu_seqlens.present()) return call_.inputs.qkv.shape[1];
    return has_drafts() ? call_.slots.state_indices.shape[1] : 0;
  }

  [[nodiscard]] ConvolutionUpdate convolution(const TensorView& output) const {
    Slots slots = call_.slots;
    if (rolls() && slots.state_indices.shape[1] > 0) slots.state_indices = slots.state_indices.select(1, 0);
    return {parts_.convolution().inputs, slots, output};
  }

  [[nodiscard]] DeltaRuleDecode recurrence(const TensorView& qkv) const {
    Slots slots = call_.slots;
    slots.history_first.reset();
    return {parts_.recurrence(qkv).inputs, slots, call_.output};
  }

  [[nodiscard]] GatedNormForward norm() const { return {parts_.norm(call_.output), call_.output}; }

  const MixerStep& call_;
  MixerParts parts_;
};

}  // namespace

std::size_t workspace_bytes(const MixerStep& call, int threads) {
  return SteppingMixer(call).with_steps(threads, [&](const Checker& check, Argument model, const auto& steps) {
    return Launcher::workspace_bytes(check, model, threads, steps);
  });
}

void run(const MixerStep& call, const Execution& execution) {
  SteppingMixer(call).with_steps(execution.threads, [&](const Checker& check, Argument model, const auto& steps) {
    Launcher::launch(check, model, execution, steps);
  });
}

}  // namespace deltarelay
