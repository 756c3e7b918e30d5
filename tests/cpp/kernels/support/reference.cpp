#include "support/reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>

namespace deltarelay::testing {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

double dot(std::span<const double> a, std::span<const double> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0);
}

void add_scaled(std::span<double> sum, double factor, std::span<const double> term) {
  for (std::size_t index = 0; index < sum.size(); ++index) sum[index] += factor * term[index];
}

template <class Container>
auto row_of(Container& values, std::size_t row, std::size_t width) {
  return std::span(values).subspan(row * width, width);
}

/// One token of one value head after every activation, or the gradients of the same.
struct Token {
  Values q;
  Values k;
  Values v;
  Values decay;  ///< [K]. As a gradient, that of its logarithm.
  double beta = 0;
};

/// state^T x
Values read(const Values& state, const Values& x) {
  Values result(state.size() / x.size());
  for (std::size_t row = 0; row < x.size(); ++row) add_scaled(result, x[row], row_of(state, row, result.size()));
  return result;
}

/// state = diag(decay) before. The two may be the same.
void apply_decay(Values& state, const Values& before, const Values& decay) {
  const std::size_t width = before.size() / decay.size();
  state.resize(before.size());
  for (std::size_t row = 0; row < decay.size(); ++row) {
    std::ranges::transform(row_of(before, row, width), row_of(state, row, width).begin(),
                           [factor = decay[row]](double value) { return factor * value; });
  }
}

/// state += factor * x y^T
void add_outer(Values& state, double factor, const Values& x, std::span<const double> y) {
  for (std::size_t row = 0; row < x.size(); ++row) add_scaled(row_of(state, row, y.size()), factor * x[row], y);
}

/// S <- diag(decay) before, then S <- S + beta k (v - S^T k)^T. Returns v - S^T k.
Values step(Values& state, const Values& before, const Token& token, const Values& v) {
  apply_decay(state, before, token.decay);
  Values residual = v;
  add_scaled(residual, -1, read(state, token.k));
  add_outer(state, token.beta, token.k, residual);
  return residual;
}

/// Takes dS from after a token to before it, and returns the gradient of beta (v - S^T k).
Values step_back(Values& grad_state, const Token& token, std::span<const double> grad_output) {
  add_outer(grad_state, 1, token.q, grad_output);
  Values grad_update = read(grad_state, token.k);
  add_outer(grad_state, -token.beta, token.k, grad_update);
  apply_decay(grad_state, grad_state, token.decay);
  return grad_update;
}

/// `step_back` with the token's gradients, from the states before and after it and what `step` returned.
Token differentiate_step(Values& grad_state, const Token& token, std::span<const double> grad_output,
                         const Values& before, const Values& after, const Values& residual) {
  const std::size_t key_dim = token.k.size();
  const std::size_t value_dim = token.v.size();
  Token gradient{Values(key_dim), Values(key_dim), Values(value_dim), Values(key_dim)};
  for (std::size_t row = 0; row < key_dim; ++row) {
    gradient.q[row] = dot(row_of(after, row, value_dim), grad_output);
    gradient.k[row] = token.beta * dot(row_of(grad_state, row, value_dim), residual);
  }
  add_scaled(gradient.k, token.beta * dot(grad_output, residual), token.q);
  const Values grad_update = step_back(grad_state, token, grad_output);
  add_scaled(gradient.v, token.beta, grad_update);
  gradient.beta = dot(grad_update, residual);
  for (std::size_t row = 0; row < key_dim; ++row) {
    gradient.k[row] -= token.decay[row] * dot(row_of(before, row, value_dim), gradient.v);
    gradient.decay[row] = dot(row_of(before, row, value_dim), row_of(grad_state, row, value_dim));
  }
  return gradient;
}

/// One value head of one document.
class Chain {
 public:
  Chain(const Case& test, const Inputs& inputs, Results& results, std::int64_t document, std::int64_t begin, int head)
      : test_(test), inputs_(inputs), results_(results), document_(document), begin_(begin), head_(head) {
    for (std::int64_t index = 0; index < test.lengths[document]; ++index) tokens_.push_back(activate(index));
  }

  void forward() {
    Values state = read_state(inputs_.initial_state);
    for (std::int64_t index = 0; index < std::ssize(tokens_); ++index) {
      if (test_.backward && index % kInterval == 0) checkpoints_.push_back(state);
      step(state, state, tokens_[index], tokens_[index].v);
      std::ranges::copy(read(state, tokens_[index].q), value_row(results_["output"], index).begin());
    }
    if (test_.final_state) write_state(results_["final_state"], state);
  }

  void backward() {
    Values grad_state = read_state(inputs_.grad_final_state);
    std::vector<Values> states(kInterval + 1);
    std::vector<Values> residuals(kInterval);
    for (std::int64_t first = (std::ssize(checkpoints_) - 1) * kInterval; first >= 0; first -= kInterval) {
      const std::int64_t last = std::min(first + kInterval, std::ssize(tokens_)) - 1;
      states[0] = checkpoints_[first / kInterval];
      for (std::int64_t index = first; index <= last; ++index) {
        residuals[index - first] =
            step(states[index - first + 1], states[index - first], tokens_[index], tokens_[index].v);
      }
      for (std::int64_t index = last; index >= first; --index) {
        const auto grad_output = value_row(inputs_.grad_output, index);
        add_gradients(index, differentiate_step(grad_state, tokens_[index], grad_output, states[index - first],
                                                states[index - first + 1], residuals[index - first]));
      }
    }
    if (test_.initial_state) write_state(results_["grad_initial_state"], grad_state);
  }

  void summarize() {
    const std::size_t key_dim = test_.key_dim;
    Values state(key_dim * test_.value_dim);
    Values gradient = state;
    Values transition(key_dim * key_dim);
    for (std::size_t row = 0; row < key_dim; ++row) transition[row * key_dim + row] = 1;
    for (const Token& token : tokens_) {
      step(state, state, token, token.v);
      if (test_.transition) step(transition, transition, token, Values(key_dim));
    }
    for (std::int64_t index = std::ssize(tokens_) - 1; index >= 0; --index) {
      step_back(gradient, tokens_[index], value_row(inputs_.grad_output, index));
    }
    const auto write = [&](const char* name, const Values& matrix) {
      std::ranges::copy(matrix, row_of(results_[name], document_ * test_.value_heads + head_, matrix.size()).begin());
    };
    write("summary_state", state);
    write("summary_gradient", gradient);
    if (test_.transition) write("summary_transition", transition);
  }

 private:
  static constexpr std::int64_t kInterval = 32;

  [[nodiscard]] std::int64_t slot(std::int64_t index) const { return (begin_ + index) * test_.value_heads + head_; }

  template <class Container>
  auto value_row(Container& values, std::int64_t index) const -> decltype(row_of(values, 0, 0)) {
    return row_of(values, slot(index), test_.value_dim);
  }

  template <class Container>
  auto key_row(Container& values, std::int64_t index) const -> decltype(row_of(values, 0, 0)) {
    return row_of(values, slot(index) / (test_.value_heads / test_.key_heads), test_.key_dim);
  }

  [[nodiscard]] bool has_state() const {
    return document_ >= test_.first_state && document_ < test_.first_state + test_.state_rows();
  }

  [[nodiscard]] std::int64_t state_slot() const { return (document_ - test_.first_state) * test_.value_heads + head_; }

  [[nodiscard]] Values read_state(const Values& states) const {
    Values state(static_cast<std::size_t>(test_.key_dim) * test_.value_dim);
    if (has_state() && !states.empty()) std::ranges::copy(row_of(states, state_slot(), state.size()), state.begin());
    return state;
  }

  void write_state(Values& states, const Values& state) const {
    if (has_state()) std::ranges::copy(state, row_of(states, state_slot(), state.size()).begin());
  }

  [[nodiscard]] double norm_factor(std::span<const double> x) const {
    return test_.normalize_qk ? 1 / std::sqrt(dot(x, x) + 1e-6) : 1;
  }

  struct GateValue {
    double log_decay;
    double slope = 1;        ///< With respect to g and dt_bias.
    double a_log_slope = 0;  ///< With respect to A_log.
  };

  [[nodiscard]] GateValue gate(std::int64_t index, int channel) const {
    const std::int64_t channels = test_.decay_channels();
    const double raw = inputs_.g[slot(index) * channels + channel];
    if (test_.gate == GateActivation::none) return {raw};
    const double x = raw + (test_.has_dt_bias() ? inputs_.dt_bias[head_ * channels + channel] : 0);
    const double rate = test_.has_a_log() ? std::exp(inputs_.a_log[head_]) : 1;
    if (test_.gate == GateActivation::softplus) return {-rate * softplus(x), -rate * sigmoid(x), -rate * softplus(x)};
    const double slope = test_.lower_bound * rate * sigmoid(rate * x) * sigmoid(-rate * x);
    return {test_.lower_bound * sigmoid(rate * x), slope, slope * x};
  }

  [[nodiscard]] Token activate(std::int64_t index) const {
    Token token{Values(test_.key_dim), Values(test_.key_dim), Values(test_.value_dim), Values(test_.key_dim)};
    const auto q = key_row(inputs_.q, index);
    const auto k = key_row(inputs_.k, index);
    add_scaled(token.q, test_.query_scale() * norm_factor(q), q);
    add_scaled(token.k, norm_factor(k), k);
    add_scaled(token.v, 1, value_row(inputs_.v, index));
    for (int channel = 0; channel < test_.key_dim; ++channel) {
      token.decay[channel] = std::exp(gate(index, channel % test_.decay_channels()).log_decay);
    }
    token.beta = inputs_.beta[slot(index)];
    if (test_.beta_sigmoid_scale != 0) token.beta = test_.beta_sigmoid_scale * sigmoid(token.beta);
    return token;
  }

  void add_through_norm(std::span<double> sum, double scale, const Values& gradient, std::span<const double> x) const {
    const double factor = norm_factor(x);
    add_scaled(sum, scale * factor, gradient);
    if (test_.normalize_qk) add_scaled(sum, -scale * factor * factor * factor * dot(gradient, x), x);
  }

  void add_gradients(std::int64_t index, const Token& gradient) {
    add_through_norm(key_row(results_["grad_q"], index), test_.query_scale(), gradient.q, key_row(inputs_.q, index));
    add_through_norm(key_row(results_["grad_k"], index), 1, gradient.k, key_row(inputs_.k, index));
    add_scaled(value_row(results_["grad_v"], index), 1, gradient.v);
    const double raw_beta = inputs_.beta[slot(index)];
    const double beta_slope = test_.beta_sigmoid_scale == 0 ? 1 : tokens_[index].beta * sigmoid(-raw_beta);
    results_["grad_beta"][slot(index)] = gradient.beta * beta_slope;

    const std::int64_t channels = test_.decay_channels();
    Values& grad_g = results_["grad_g"];
    for (int row = 0; row < test_.key_dim; ++row) {
      const int channel = row % test_.decay_channels();
      const GateValue value = gate(index, channel);
      grad_g[slot(index) * channels + channel] += gradient.decay[row] * value.slope;
      if (test_.has_dt_bias())
        results_["grad_dt_bias"][head_ * channels + channel] += gradient.decay[row] * value.slope;
      if (test_.has_a_log()) results_["grad_a_log"][head_] += gradient.decay[row] * value.a_log_slope;
    }
  }

  const Case& test_;
  const Inputs& inputs_;
  Results& results_;
  std::int64_t document_;
  std::int64_t begin_;
  int head_;
  std::vector<Token> tokens_;
  std::vector<Values> checkpoints_;
};

Results zero_results(const Case& test, const Inputs& inputs) {
  Results results;
  const auto add = [&](bool wanted, const char* name, std::size_t size) {
    if (wanted) results[name].resize(size);
  };
  add(true, "output", inputs.v.size());
  add(test.final_state, "final_state", inputs.grad_final_state.size());
  add(test.backward, "grad_q", inputs.q.size());
  add(test.backward, "grad_k", inputs.k.size());
  add(test.backward, "grad_v", inputs.v.size());
  add(test.backward, "grad_g", inputs.g.size());
  add(test.backward, "grad_beta", inputs.beta.size());
  add(test.backward && test.initial_state, "grad_initial_state", inputs.initial_state.size());
  add(test.backward && test.has_a_log(), "grad_a_log", inputs.a_log.size());
  add(test.backward && test.has_dt_bias(), "grad_dt_bias", inputs.dt_bias.size());
  const std::size_t rows = test.documents() * test.value_heads * test.key_dim;
  add(test.summaries, "summary_state", rows * test.value_dim);
  add(test.summaries, "summary_gradient", rows * test.value_dim);
  add(test.summaries && test.transition, "summary_transition", rows * test.key_dim);
  return results;
}

}  // namespace

Results reference(const Case& test, const Inputs& inputs) {
  Results results = zero_results(test, inputs);
  const std::vector<std::int64_t> boundaries = test.boundaries();
  for (std::int64_t document = 0; document < test.documents(); ++document) {
    for (int head = 0; head < test.value_heads; ++head) {
      Chain chain(test, inputs, results, document, boundaries[document], head);
      chain.forward();
      if (test.backward) chain.backward();
      if (test.summaries) chain.summarize();
    }
  }
  return results;
}

std::map<std::string, double> parameter_term_sizes(const Case& test, const Inputs& inputs, const Results& results) {
  if (!test.backward || test.gate == GateActivation::none) return {};
  const Values& grad_g = results.at("grad_g");
  double bias_squares = 0;
  double rate_squares = 0;
  for (std::size_t index = 0; index < grad_g.size(); ++index) {
    if (grad_g[index] == 0) continue;  // padding, whose g is NaN
    const double x = inputs.g[index] + (test.has_dt_bias() ? inputs.dt_bias[index % inputs.dt_bias.size()] : 0);
    const double for_rate = grad_g[index] * (test.gate == GateActivation::softplus ? softplus(x) / sigmoid(x) : x);
    bias_squares += grad_g[index] * grad_g[index];
    rate_squares += for_rate * for_rate;
  }
  std::map<std::string, double> sizes;
  if (test.has_dt_bias()) sizes["grad_dt_bias"] = std::max(std::sqrt(bias_squares), 1e-30);
  if (test.has_a_log()) sizes["grad_a_log"] = std::max(std::sqrt(rate_squares), 1e-30);
  return sizes;
}

}  // namespace deltarelay::testing
