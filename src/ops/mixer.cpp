// The mixer is a chain of calls to the three ops, whose tensors in between are views of the workspace or of what it
// saves. Every link is checked and sized before the first one runs.
#include "deltarelay/mixer.h"

#include <algorithm>
#include <iterator>
#include <optional>

#include "core/arena.h"
#include "core/checker.h"
#include "deltarelay/context.h"
#include "deltarelay/convolution.h"
#include "ops/comparison.h"
#include "ops/mixer_parts.h"
#include "ops/mixer_recurrence.h"
#include "parallel/context_state.h"

namespace deltarelay {
namespace {

constexpr auto kSavedBytes = [](const auto& call) { return saved_bytes(call); };
constexpr auto kCutStateSize = [](const auto& call) { return cut_state_size(call); };
constexpr auto kStateShape = [](const auto& call) { return state_shape(call); };

/// A call whose sizes have passed validation.
class Mixer : public MixerParts {
 public:
  explicit Mixer(const MixerInputs& inputs) : MixerParts("delta_mixer", inputs), inputs_(inputs) {}

  [[nodiscard]] std::size_t saved_bytes() const {
    Arena arena = unallocated(1);
    const ConvolutionForward first = saving_convolution(arena);
    static_cast<void>(first_recurrence(first.output, {}, arena));
    return arena.bytes();
  }

  [[nodiscard]] SavedSize saved_size() const {
    if (inputs_.context != nullptr) checker().fail("context must be absent for saved_size, got one");
    const std::size_t element = element_bytes(inputs_.qkv.dtype);
    SavedSize size{.per_token = element * inputs_.qkv.shape[2], .fixed = Arena::kStep};
    if (inputs_.options.recompute) {
      size.fixed += asked(recurrence(inputs_.qkv), kCutStateSize).most;
      return size;
    }
    const SavedSize own = asked(recurrence(inputs_.qkv), [](const auto& call) { return deltarelay::saved_size(call); });
    size.per_token += element * inputs_.gate.shape[2] * inputs_.gate.shape[3] + own.per_token;
    size.fixed += 2 * Arena::kStep + own.fixed;
    return size;
  }

  /// Calls `use(link)` for each link in order.
  template <class Use>
  void chain(const MixerForward& call, Arena& scratch, Use use) const {
    checker().like({"output", call.output}, {"gate", inputs_.gate});
    checker().writable(
        {{"output", call.output}, {"final_state", call.final_state}, {"final_conv_state", call.final_conv_state}},
        {{"qkv", inputs_.qkv}, {"gate", inputs_.gate}});
    if (call.save_for_backward) checker().buffer("saved", call.saved, saved_bytes());
    Arena saved(call.saved);
    ConvolutionForward first = saving_convolution(call.save_for_backward ? saved : scratch);
    first.final_state = call.final_conv_state;
    MixerRecurrence second{recurrence(first.output)};
    second.output = call.output;
    if (call.save_for_backward) second = first_recurrence(first.output, call.output, saved);
    second.final_state = call.final_state;
    const GatedNormForward third{.inputs = norm(second.output), .output = call.output};
    use(first);
    // Where the recurrence's own output is kept as well, the norm is quicker in a pass of its own.
    const bool fused = second.output.data == call.output.data &&
                       asked(second, [&](const auto& own) { return takes_norm(own, third.inputs); });
    if (fused) {
      asked(third, [](const auto& own) { return workspace_bytes(own); });  // For its checks.
      second.norm = third.inputs;
    }
    use(second);
    if (!fused) use(third);
  }

  template <class Use>
  void chain(const MixerBackward& call, Arena& scratch, Use use) const {
    checker().writable({{"grad_qkv", call.grad_qkv},
                        {"grad_g", call.grad_g},
                        {"grad_beta", call.grad_beta},
                        {"grad_gate", call.grad_gate}},
                       {{"qkv", inputs_.qkv}, {"g", inputs_.g}, {"beta", inputs_.beta}, {"gate", inputs_.gate}});
    checker().buffer("saved", call.saved, saved_bytes());
    const bool recompute = inputs_.options.recompute;
    Arena saved(call.saved);
    const ConvolutionForward first = saving_convolution(saved);
    MixerRecurrence second = first_recurrence(first.output, {}, saved);
    if (recompute) second = {saving_recurrence(first.output, scratch), second.cut_states, true};
    const TensorView grad_recurrence = recompute ? second.output : scratch.take_like(inputs_.gate);
    const TensorView grad_convolution = scratch.take_like(inputs_.qkv);
    const auto [grad_q, grad_k, grad_v] = heads_of(grad_convolution);
    if (recompute) use(second);
    use(GatedNormBackward{.inputs = norm(second.output),
                          .grad_output = call.grad_output,
                          .grad_x = grad_recurrence,
                          .grad_gate = call.grad_gate,
                          .grad_weight = call.grad_norm_weight});
    use(DeltaRuleBackward{.inputs = second.inputs,
                          .saved = second.saved,
                          .grad_output = grad_recurrence,
                          .grad_final_state = call.grad_final_state,
                          .grad_q = grad_q,
                          .grad_k = grad_k,
                          .grad_v = grad_v,
                          .grad_g = call.grad_g,
                          .grad_beta = call.grad_beta,
                          .grad_initial_state = call.grad_initial_state,
                          .grad_a_log = call.grad_a_log,
                          .grad_dt_bias = call.grad_dt_bias});
    use(ConvolutionBackward{.inputs = first.inputs,
                            .saved = first.saved,
                            .grad_output = grad_convolution,
                            .grad_final_state = call.grad_final_conv_state,
                            .grad_x = call.grad_qkv,
                            .grad_weight = call.grad_conv_weight,
                            .grad_bias = call.grad_conv_bias,
                            .grad_initial_state = call.grad_initial_conv_state});
  }

 private:
  /// `call`, with its output and what it saves in `arena`.
  template <class Call>
  Call saving(Call call, const TensorView& model, Arena& arena) const {
    call.output = arena.take_like(model);
    call.save_for_backward = true;
    call.saved = arena.take_buffer(asked(call, kSavedBytes));
    return call;
  }

  ConvolutionForward saving_convolution(Arena& arena) const { return saving(convolution(), inputs_.qkv, arena); }
  DeltaRuleForward saving_recurrence(const TensorView& qkv, Arena& arena) const {
    return saving(recurrence(qkv), inputs_.gate, arena);
  }

  /// The forward's, where a backward follows. Of one that the backward repeats, only the states at its cuts are kept.
  MixerRecurrence first_recurrence(const TensorView& qkv, const TensorView& output, Arena& arena) const {
    if (!inputs_.options.recompute) return {saving_recurrence(qkv, arena)};
    MixerRecurrence call{recurrence(qkv)};
    call.output = output;
    call.cut_states = arena.take_buffer(asked(call, kCutStateSize).bytes);
    return call;
  }

  const MixerInputs& inputs_;
};

Signature results_of(const MixerForward& call) {
  return {.results = {call.output, call.final_state, call.final_conv_state}};
}

Signature results_of(const MixerBackward& call) {
  return {.backward = true,
          .results = {call.grad_qkv, call.grad_g, call.grad_beta, call.grad_gate, call.grad_conv_weight,
                      call.grad_conv_bias, call.grad_norm_weight, call.grad_a_log, call.grad_dt_bias,
                      call.grad_initial_state, call.grad_initial_conv_state}};
}

template <class Call>
Signature mixer_signature(const Call& call) {
  const MixerOptions& options = call.inputs.options;
  Signature signature = results_of(call);
  Terms& terms = signature.terms;
  terms = {{"recompute", options.recompute},
           {"eps", fingerprint(options.eps)},
           {"activation", static_cast<int>(options.activation)}};
  Arena scratch = unallocated(2);
  Mixer(call.inputs).chain(call, scratch, [&](const auto& link) {
    if constexpr (requires { link.inputs.context; }) {
      std::ranges::copy(signature_of(link).terms, std::back_inserter(terms));
    }
  });
  return signature;
}

/// The links share what the tensors between them leave of the workspace.
template <class Call>
std::size_t chain_bytes(const Call& call, int threads) {
  Arena scratch = unallocated(2);
  std::size_t most = 0;
  const Mixer mixer(call.inputs);
  mixer.chain(call, scratch, [&](const auto& link) {
    most = std::max(most, mixer.asked(link, [&](const auto& own) { return workspace_bytes(own, threads); }));
  });
  return scratch.bytes() + most;
}

/// Calls `use(check, model, steps)`. The ranks compare the whole call once, and not each link.
template <class Call, class Use>
auto with_chain(const Call& call, int threads, Use use) {
  std::optional<Context> context;
  Call links = call;
  if (call.inputs.context != nullptr) {
    links.inputs.context = &context.emplace(parallel::ContextState::without_comparisons(*call.inputs.context));
  }
  const Mixer mixer(links.inputs);
  const auto sign = [&call] { return mixer_signature(call); };
  const auto steps = [&, bytes = chain_bytes(links, threads)](Launcher& launcher) {
    Arena scratch(launcher.arena().take_buffer(bytes));
    if (!launcher.live()) return;
    mixer.chain(links, scratch, [&](const auto& link) { run(link, {scratch.rest(), launcher.stream(), threads}); });
  };
  return use(mixer.checker(), {"qkv", call.inputs.qkv}, agreed(mixer.checker(), call.inputs.context, sign, steps));
}

template <class Call>
std::size_t measure_mixer(const Call& call, int threads) {
  return with_chain(call, threads, [&](const Checker& check, Argument model, const auto& steps) {
    return Launcher::workspace_bytes(check, model, threads, steps);
  });
}

template <class Call>
void launch_mixer(const Call& call, const Execution& execution) {
  with_chain(call, execution.threads, [&](const Checker& check, Argument model, const auto& steps) {
    Launcher::launch(check, model, execution, steps);
  });
}

}  // namespace

StateShape state_shape(const MixerForward& call) {
  const Mixer mixer(call.inputs);
  return mixer.asked(mixer.recurrence(call.inputs.qkv), kStateShape);
}

std::array<std::int64_t, 3> conv_state_shape(const MixerForward& call) {
  const Mixer mixer(call.inputs);
  return mixer.asked(mixer.convolution(), kStateShape);
}

std::size_t saved_bytes(const MixerForward& call) { return Mixer(call.inputs).saved_bytes(); }
SavedSize saved_size(const MixerForward& call) { return Mixer(call.inputs).saved_size(); }

std::size_t workspace_bytes(const MixerForward& call, int threads) { return measure_mixer(call, threads); }
std::size_t workspace_bytes(const MixerBackward& call, int threads) { return measure_mixer(call, threads); }

void run(const MixerForward& call, const Execution& execution) { launch_mixer(call, execution); }
void run(const MixerBackward& call, const Execution& execution) { launch_mixer(call, execution); }

}  // namespace deltarelay
