// The mixer is a chain of calls to the three ops, whose tensors in between are views of the workspace or of what it
// saves. Every link is checked and sized before the first one runs.
#include "deltarelay/mixer.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <string>
#include <string_view>

#include "core/arena.h"
#include "core/checker.h"
#include "deltarelay/context.h"
#include "deltarelay/convolution.h"
#include "ops/comparison.h"
#include "ops/mixer_recurrence.h"
#include "parallel/context_state.h"

namespace deltarelay {
namespace {

constexpr const char* kMixer = "delta_mixer";

/// Stands for memory that the caller has yet to bring. Checks tell tensors apart by address, and nothing reads it.
Arena unallocated(std::uintptr_t region) {
  constexpr std::uintptr_t kRegionBytes = std::uintptr_t{1} << 60;
  return Arena({reinterpret_cast<void*>(region * kRegionBytes), kRegionBytes});  // NOLINT(performance-no-int-to-ptr)
}

const char* part_of(const ConvolutionInputs& /*inputs*/) { return "convolution"; }
const char* part_of(const DeltaRuleInputs& /*inputs*/) { return "recurrence"; }
const char* part_of(const GatedNormInputs& /*inputs*/) { return "norm"; }

/// `ask(call)`, whose errors name the mixer and its part instead of that op.
template <class Call, class Ask>
auto asked(const Call& call, Ask ask) {
  const auto renamed = [&](std::string_view message) {
    return std::string(kMixer) + ": the " + part_of(call.inputs) + "'s" +
           std::string(message.substr(message.find(':') + 1));
  };
  try {
    return ask(call);
  } catch (const ValueError& error) {
    throw ValueError(renamed(error.what()));
  } catch (const TypeError& error) {
    throw TypeError(renamed(error.what()));
  }
}

constexpr auto kSavedBytes = [](const auto& call) { return saved_bytes(call); };
constexpr auto kCutStateSize = [](const auto& call) { return cut_state_size(call); };
constexpr auto kStateShape = [](const auto& call) { return state_shape(call); };

/// A call whose sizes have passed validation.
class Mixer {
 public:
  explicit Mixer(const MixerInputs& inputs) : check_(kMixer), inputs_(inputs) {
    const Argument qkv{"qkv", inputs.qkv};
    const Argument gate{"gate", inputs.gate};
    check_.dims(qkv, 3, "[B, T, D]");
    check_.floating(qkv);
    check_.dims(gate, 4, "[B, T, HV, V]");
    const auto& shape = inputs.gate.shape;
    check_.shape(gate, {inputs.qkv.shape[0], inputs.qkv.shape[1], shape[2], shape[3]}, "[B, T, HV, V]");
    check_.same_dtype(gate, qkv);
    check_.same_device(gate, qkv);
    check_.heads(gate);
    const std::int64_t heads = inputs.options.key_heads;
    if (heads < 1 || shape[2] % heads != 0) {
      check_.fail("key_heads must divide the ", shape[2], " heads of gate, got ", heads);
    }
    keys_ = (inputs.qkv.shape[2] - shape[2] * shape[3]) / 2;
    if (keys_ < 1 || keys_ % heads != 0 || 2 * keys_ + shape[2] * shape[3] != inputs.qkv.shape[2]) {
      check_.fail("qkv must have 2 H K + HV V channels, with H = ", heads, ", HV = ", shape[2], " and V = ", shape[3],
                  ", got ", inputs.qkv.shape[2]);
    }
    if (inputs.context != nullptr && inputs.context->options().num_decodes > 0) {
      check_.fail("cp_context must have no decodes, got ", inputs.context->options().num_decodes);
    }
  }

  [[nodiscard]] const Checker& checker() const { return check_; }

  [[nodiscard]] ConvolutionForward convolution() const {
    return {.inputs = {.x = inputs_.qkv,
                       .weight = inputs_.conv_weight,
                       .bias = inputs_.conv_bias,
                       .initial_state = inputs_.initial_conv_state,
                       .cu_seqlens = inputs_.cu_seqlens,
                       .activation = Activation::silu,
                       .context = inputs_.context}};
  }

  [[nodiscard]] DeltaRuleForward recurrence(const TensorView& qkv) const {
    const auto [q, k, v] = heads_of(qkv);
    return {.inputs = {.q = q,
                       .k = k,
                       .v = v,
                       .g = inputs_.g,
                       .beta = inputs_.beta,
                       .initial_state = inputs_.initial_state,
                       .a_log = inputs_.a_log,
                       .dt_bias = inputs_.dt_bias,
                       .cu_seqlens = inputs_.cu_seqlens,
                       .options = inputs_.options.recurrence,
                       .context = inputs_.context}};
  }

  [[nodiscard]] std::size_t saved_bytes() const {
    Arena arena = unallocated(1);
    const ConvolutionForward first = saving_convolution(arena);
    static_cast<void>(first_recurrence(first.output, {}, arena));
    return arena.bytes();
  }

  [[nodiscard]] SavedSize saved_size() const {
    if (inputs_.context != nullptr) check_.fail("context must be absent for saved_size, got one");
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
    check_.like({"output", call.output}, {"gate", inputs_.gate});
    check_.writable(
        {{"output", call.output}, {"final_state", call.final_state}, {"final_conv_state", call.final_conv_state}},
        {{"qkv", inputs_.qkv}, {"gate", inputs_.gate}});
    if (call.save_for_backward) check_.buffer("saved", call.saved, saved_bytes());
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
    check_.writable({{"grad_qkv", call.grad_qkv},
                     {"grad_g", call.grad_g},
                     {"grad_beta", call.grad_beta},
                     {"grad_gate", call.grad_gate}},
                    {{"qkv", inputs_.qkv}, {"g", inputs_.g}, {"beta", inputs_.beta}, {"gate", inputs_.gate}});
    check_.buffer("saved", call.saved, saved_bytes());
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
  /// q, k and v within a tensor [B, T, D].
  [[nodiscard]] std::array<TensorView, 3> heads_of(const TensorView& qkv) const {
    const auto part = [&](std::int64_t begin, std::int64_t end, std::int64_t heads) {
      TensorView view = qkv.slice(2, begin, end).unsqueeze(2);
      view.shape[2] = heads;
      view.shape[3] /= heads;
      view.strides[2] = view.shape[3] * view.strides[3];
      return view;
    };
    const std::int64_t heads = inputs_.options.key_heads;
    return {part(0, keys_, heads), part(keys_, 2 * keys_, heads), part(2 * keys_, qkv.shape[2], inputs_.gate.shape[2])};
  }

  [[nodiscard]] GatedNormInputs norm(const TensorView& x) const {
    return {.x = x,
            .gate = inputs_.gate,
            .weight = inputs_.norm_weight,
            .eps = inputs_.options.eps,
            .activation = inputs_.options.activation};
  }

  /// `call`, with its output and what it saves in `arena`.
  template <class Call>
  static Call saving(Call call, const TensorView& model, Arena& arena) {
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

  Checker check_;
  const MixerInputs& inputs_;
  std::int64_t keys_ = 0;  // H K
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
  Mixer(call.inputs).chain(call, scratch, [&](const auto& link) {
    most = std::max(most, asked(link, [&](const auto& own) { return workspace_bytes(own, threads); }));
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
  return asked(Mixer(call.inputs).recurrence(call.inputs.qkv), kStateShape);
}

std::array<std::int64_t, 3> conv_state_shape(const MixerForward& call) {
  return asked(Mixer(call.inputs).convolution(), kStateShape);
}

std::size_t saved_bytes(const MixerForward& call) { return Mixer(call.inputs).saved_bytes(); }
SavedSize saved_size(const MixerForward& call) { return Mixer(call.inputs).saved_size(); }

std::size_t workspace_bytes(const MixerForward& call, int threads) { return measure_mixer(call, threads); }
std::size_t workspace_bytes(const MixerBackward& call, int threads) { return measure_mixer(call, threads); }

void run(const MixerForward& call, const Execution& execution) { launch_mixer(call, execution); }
void run(const MixerBackward& call, const Execution& execution) { launch_mixer(call, execution); }

}  // namespace deltarelay
