// The activations of g and beta, and their gradients.
#pragma once

#include "cpu/delta_rule/addressing.h"
#include "cpu/delta_rule/gate_curve.h"

namespace deltarelay::cpu::DELTARELAY_TARGET {

inline Line load_beta(const DeltaRuleProblem& problem, const Tokens& tokens, int head) {
  Line beta = load_line(tokens.line(problem.beta, head));
  if (problem.beta_sigmoid_scale == 0) return beta;
  for_each_vector(1, [&](int /*tile*/, int token) {
    store(&beta.at[token], problem.beta_sigmoid_scale * sigmoid(load(&beta.at[token])));
  });
  return beta;
}

inline void store_beta_gradient(const DeltaRuleBackwardParams& params, const Tokens& tokens, int head, Line gradient) {
  if (const float scale = params.problem.beta_sigmoid_scale; scale != 0) {
    const Line raw = load_line(tokens.line(params.problem.beta, head));
    for_each_vector(1, [&](int /*tile*/, int token) {
      store(&gradient.at[token], load(&gradient.at[token]) * scale * sigmoid_slope(load(&raw.at[token])));
    });
  }
  store_line(tokens.line(params.grad_beta, head), gradient);
}

/// Sums over tokens of the gradients of one head's dt_bias and A_log. For GDN the lanes still have to be summed.
struct GateSums {
  Line bias[kMaxTiles] = {};
  Line a_log = {};

  /// Writes [C + 1] floats.
  void write(const DeltaRuleProblem& problem, float* destination) const {
    const int channels = problem.decay_channels();
    for (int channel = 0; channel < channels; ++channel) {
      destination[channel] = problem.decay_per_channel ? bias[channel / kTile].at[channel % kTile] : sum_of(bias[0]);
    }
    destination[channels] = sum_of(a_log);
  }
};

/// One value head's way from g to the log decay. A chunk's gates are a [16, K] matrix for KDA and a line for GDN.
class Gate {
 public:
  Gate(const DeltaRuleProblem& problem, int head)
      : problem_(&problem),
        head_(head),
        curve_(problem, problem.a_log.present() ? load_line(parameter(problem.a_log, 1)).at[0] : 0) {
    if (problem.gate == GateActivation::none || !problem.dt_bias.present()) return;
    Window bias = parameter(problem.dt_bias, problem.decay_channels());
    if (!problem.decay_per_channel) {
      bias.columns = kTile;
      bias.column_stride = 0;
    }
    for (int tile = 0; tile < tiles_for(bias.columns); ++tile) bias_[tile] = load_line(bias.strips(tile, 1));
  }

  [[nodiscard]] int head() const { return head_; }

  /// Zero past the last token.
  [[nodiscard]] Line log_decay(const Tokens& tokens) const {
    Line gates = load_line(tokens.line(problem_->g, head_));
    activate(gates.at, 0);
    for (int token = tokens.count(); token < kTile; ++token) gates.at[token] = 0;
    return gates;
  }

  /// Zero past the last token.
  void log_decay(Matrix gates, const Tokens& tokens) const {
    load_matrix(gates, tokens.rows(problem_->g, head_));
    if (problem_->gate == GateActivation::none) return;
    for (int tile = 0; tile < gates.columns; ++tile) {
      for (int token = 0; token < tokens.count(); ++token) activate(gates.tiles[tile].at[token], tile);
    }
  }

  /// From the gradient of the log decay to that of g.
  void store_gradient(const TensorView& grad_g, const Tokens& tokens, Line gradient, GateSums& sums) const {
    if (problem_->gate != GateActivation::none) {
      for (int token = tokens.count(); token < kTile; ++token) gradient.at[token] = 0;
      differentiate(gradient.at, load_line(tokens.line(problem_->g, head_)).at, 0, sums);
    }
    store_line(tokens.line(grad_g, head_), gradient);
  }

  /// Overwrites `gradient` and `spare`, both [16, K].
  void store_gradient(const TensorView& grad_g, const Tokens& tokens, Matrix gradient, Matrix spare,
                      GateSums& sums) const {
    if (problem_->gate != GateActivation::none) {
      load_matrix(spare, tokens.rows(problem_->g, head_));
      for (int tile = 0; tile < gradient.columns; ++tile) {
        for (int token = 0; token < tokens.count(); ++token) {
          differentiate(gradient.tiles[tile].at[token], spare.tiles[tile].at[token], tile, sums);
        }
      }
    }
    store_matrix(tokens.rows(grad_g, head_), gradient);
  }

 private:
  [[nodiscard]] Window parameter(const TensorView& view, int channels) const {
    std::byte* data = static_cast<std::byte*>(view.data) + head_ * view.strides[0] * element_bytes(view.dtype);
    return {data, view.dtype, 1, channels, 0, view.dims > 1 ? view.strides[1] : 0};
  }

  DELTARELAY_INLINE void activate(float* line, int tile) const {
    if (problem_->gate == GateActivation::none) return;
    for_each_vector(1, [&](int /*tile*/, int column) {
      store(line + column, curve_.log_decay(load(line + column) + load(&bias_[tile].at[column])));
    });
  }

  DELTARELAY_INLINE void differentiate(float* gradient, const float* raw, int tile, GateSums& sums) const {
    for_each_vector(1, [&](int /*tile*/, int column) {
      const Vector x = load(raw + column) + load(&bias_[tile].at[column]);
      const auto [grad_x, grad_a_log] = curve_.backward(x, load(gradient + column));
      store(gradient + column, grad_x);
      store(&sums.bias[tile].at[column], load(&sums.bias[tile].at[column]) + grad_x);
      store(&sums.a_log.at[column], load(&sums.a_log.at[column]) + grad_a_log);
    });
  }

  const DeltaRuleProblem* problem_;
  int head_;
  GateCurve curve_;
  Line bias_[kMaxTiles] = {};
};

}  // namespace deltarelay::cpu::DELTARELAY_TARGET
