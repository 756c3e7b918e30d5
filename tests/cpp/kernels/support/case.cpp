#include "support/case.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace deltarelay::testing {
namespace {

class Random {
 public:
  explicit Random(unsigned seed) : engine_(seed) {}

  double normal() { return normal_(engine_); }
  double uniform() { return std::uniform_real_distribution<>()(engine_); }

  Values normals(std::int64_t count) {
    Values values(count);
    for (double& value : values) value = normal();
    return values;
  }

 private:
  std::mt19937_64 engine_;
  std::normal_distribution<> normal_;
};

double logit(double probability) {
  const double inside = std::clamp(probability, 1e-12, 1 - 1e-3);
  return std::log(inside / (1 - inside));
}

int lasting_key_heads(const Case& test) {
  if (test.regime == Regime::persistent) return test.key_heads;
  return test.regime == Regime::mixed ? (test.key_heads + 3) / 4 : 0;
}

/// Unit rows, or rows of various lengths where the kernel is to normalise them.
void set_lengths(Values& rows, const Case& test, Random& random) {
  for (auto row = rows.begin(); row != rows.end(); row += test.key_dim) {
    const double length = std::sqrt(std::inner_product(row, row + test.key_dim, row, 0.0));
    const double factor = (test.normalize_qk ? 0.5 + 4 * random.uniform() : 1) / length;
    std::for_each(row, row + test.key_dim, [=](double& value) { value *= factor; });
  }
}

void shift(Values& values, double offset) {
  for (double& value : values) value += offset;
}

Values make_keys(const Case& test, Random& random) {
  constexpr std::int64_t kSubspace = 16;
  constexpr std::int64_t kRun = 48;
  const std::int64_t tokens = test.total_tokens();
  const std::int64_t width = std::int64_t{test.key_heads} * test.key_dim;
  Values keys = random.normals(tokens * width);
  for (std::int64_t head = 0; head < lasting_key_heads(test); ++head) {
    const Values basis = random.normals(kSubspace * test.key_dim);
    for (std::int64_t token = 0; token < tokens; ++token) {
      const Values weights = random.normals(kSubspace);
      for (int channel = 0; channel < test.key_dim; ++channel) {
        keys[token * width + head * test.key_dim + channel] =
            std::inner_product(weights.begin(), weights.end(), basis.begin() + channel * kSubspace, 0.0);
      }
    }
  }
  if (test.regime == Regime::repeated) {
    const Values distinct = keys;
    for (std::int64_t index = 0; index < std::ssize(keys); ++index) {
      keys[index] = distinct[index / width / kRun * width + index % width] + 0.02 * random.normal();
    }
  }
  if (test.regime == Regime::aligned) shift(keys, -5);
  set_lengths(keys, test, random);
  return keys;
}

Values make_log_decay(const Case& test, Random& random) {
  const std::int64_t channels = test.decay_channels();
  const int lasting = lasting_key_heads(test) * (test.value_heads / test.key_heads);
  const std::int64_t tokens = test.total_tokens();
  Values gates(tokens * test.value_heads * channels);
  for (int head = 0; head < test.value_heads; ++head) {
    const double rate = 1 + 15 * random.uniform();
    Values steps(channels);
    for (double& step : steps) step = 1e-3 * std::pow(100.0, random.uniform());
    const double slowdown = head < lasting ? 1e-5 : (test.regime == Regime::repeated ? 1e-3 : 1);
    for (std::int64_t token = 0; token < tokens; ++token) {
      const double steepest = random.uniform() < 0.3 ? -30 : 0;
      for (std::int64_t channel = 0; channel < channels; ++channel) {
        gates[(token * test.value_heads + head) * channels + channel] =
            test.regime == Regime::steep
                ? steepest * random.uniform()
                : slowdown * std::max(-5.0, -rate * steps[channel] * std::exp(random.normal()));
      }
    }
  }
  return gates;
}

/// Draws A_log and dt_bias, and replaces each log decay with the g that they turn into it.
void undo_gate_activation(Inputs& inputs, const Case& test, Random& random) {
  const std::int64_t channels = test.decay_channels();
  if (test.has_a_log()) inputs.a_log = random.normals(test.value_heads);
  for (double& value : inputs.a_log) value *= 0.5;
  if (test.has_dt_bias()) inputs.dt_bias = random.normals(test.value_heads * channels);
  for (std::int64_t index = 0; index < std::ssize(inputs.g); ++index) {
    const std::int64_t parameter = index % (test.value_heads * channels);
    const double rate = test.has_a_log() ? std::exp(inputs.a_log[parameter / channels]) : 1;
    const double log_decay = std::min(inputs.g[index], -1e-12);
    const double x = test.gate == GateActivation::softplus ? std::log(std::expm1(-log_decay / rate))
                                                           : logit(log_decay / test.lower_bound) / rate;
    inputs.g[index] = x - (test.has_dt_bias() ? inputs.dt_bias[parameter] : 0);
  }
}

void round_all(Values& values, DType dtype) {
  for (double& value : values) value = round_to(dtype, value);
}

void poison_padding(Values& values, const Case& test) {
  if (values.empty()) return;
  const std::int64_t width = std::ssize(values) / test.total_tokens();
  std::fill_n(values.begin(), test.padding_before * width, std::nan(""));
  std::fill_n(values.rbegin(), test.padding_after * width, std::nan(""));
}

}  // namespace

std::vector<std::int64_t> Case::boundaries() const {
  std::vector<std::int64_t> result = {padding_before};
  for (const std::int64_t length : lengths) result.push_back(result.back() + length);
  return result;
}

float Case::query_scale() const { return scale.value_or(1 / std::sqrt(static_cast<float>(key_dim))); }

std::ostream& operator<<(std::ostream& stream, const Case& test) {
  constexpr std::array kRegimeNames = {"typical", "mixed", "persistent", "steep", "repeated", "aligned"};
  constexpr std::array kTypeNames = {"float32", "bfloat16", "float16"};
  constexpr std::array kLayoutNames = {"contiguous", "row_gaps", "unaligned", "transposed", "scattered"};
  constexpr std::array kGateNames = {"none", "softplus", "bounded"};
  const auto name = [](const auto& names, auto value) { return names.at(static_cast<std::size_t>(value)); };
  stream << (test.rule == Rule::kda ? "KDA, " : "GDN, ") << name(kRegimeNames, test.regime) << ", lengths";
  for (std::size_t index = 0; index < std::min<std::size_t>(test.lengths.size(), 12); ++index) {
    stream << ' ' << test.lengths[index];
  }
  return stream << ", heads " << test.key_heads << '/' << test.value_heads << ", K " << test.key_dim << ", V "
                << test.value_dim << ", " << name(kTypeNames, test.dtype) << ", g " << name(kTypeNames, test.gate_dtype)
                << ", beta " << name(kTypeNames, test.beta_dtype) << ", " << name(kLayoutNames, test.layout)
                << ", states " << name(kLayoutNames, test.state_layout) << ", gate " << name(kGateNames, test.gate)
                << ", normalize " << test.normalize_qk << ", beta sigmoid " << test.beta_sigmoid_scale << ", fade "
                << test.allow_fade << ", threads " << test.threads << ", seed " << test.seed;
}

Inputs make_inputs(const Case& test) {
  Random random(test.seed);
  const std::int64_t tokens = test.total_tokens();
  const std::int64_t state_size = test.state_rows() * test.value_heads * test.key_dim * test.value_dim;
  Inputs inputs;
  inputs.q = random.normals(tokens * test.key_heads * test.key_dim);
  if (test.regime == Regime::aligned) shift(inputs.q, 1);
  set_lengths(inputs.q, test, random);
  inputs.k = make_keys(test, random);
  inputs.v = random.normals(tokens * test.value_heads * test.value_dim);
  inputs.g = make_log_decay(test, random);
  inputs.beta.resize(tokens * test.value_heads);
  for (double& beta : inputs.beta) {
    beta = test.regime == Regime::repeated ? 1 - 0.02 * random.uniform() : 1 / (1 + std::exp(random.normal()));
    if (test.beta_sigmoid_scale != 0) beta = logit(beta);
  }
  inputs.grad_output = random.normals(std::ssize(inputs.v));
  if (test.initial_state) inputs.initial_state = random.normals(state_size);
  if (test.final_state) inputs.grad_final_state = random.normals(state_size);
  // Of the size that the tokens themselves give a state and its gradient, so that neither share hides the other.
  for (double& value : inputs.initial_state) value *= 0.25;
  for (double& value : inputs.grad_final_state) value *= 0.25 / std::sqrt(test.key_dim);
  if (test.gate != GateActivation::none) undo_gate_activation(inputs, test, random);

  for (Values* values : {&inputs.q, &inputs.k, &inputs.v, &inputs.grad_output}) round_all(*values, test.dtype);
  for (Values* values : {&inputs.a_log, &inputs.dt_bias}) round_all(*values, test.parameter_dtype);
  for (Values* values : {&inputs.initial_state, &inputs.grad_final_state}) round_all(*values, DType::float32);
  round_all(inputs.g, test.gate_dtype);
  round_all(inputs.beta, test.beta_dtype);
  for (Values* values : {&inputs.q, &inputs.k, &inputs.v, &inputs.g, &inputs.beta, &inputs.grad_output}) {
    poison_padding(*values, test);
  }
  return inputs;
}

}  // namespace deltarelay::testing
