// The three ops that make up a mixer, as calls of their own.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "core/arena.h"
#include "core/checker.h"
#include "deltarelay/context.h"
#include "deltarelay/convolution.h"
#include "deltarelay/mixer.h"

namespace deltarelay {

/// Inputs whose sizes have passed validation.
class MixerParts {
 public:
  MixerParts(const char* op, const MixerInputs& inputs) : check_(op), inputs_(inputs) {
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

  /// `ask(call)`, whose errors name the mixer and its part instead of that op.
  template <class Call, class Ask>
  auto asked(const Call& call, Ask ask) const {
    const auto renamed = [&](std::string_view message) {
      return std::string(check_.op()) + ": the " + part_of(call.inputs) + "'s" +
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

 private:
  static const char* part_of(const ConvolutionInputs& /*inputs*/) { return "convolution"; }
  static const char* part_of(const DeltaRuleInputs& /*inputs*/) { return "recurrence"; }
  static const char* part_of(const GatedNormInputs& /*inputs*/) { return "norm"; }

  Checker check_;
  const MixerInputs& inputs_;
  std::int64_t keys_ = 0;  // H K
};

}  // namespace deltarelay
