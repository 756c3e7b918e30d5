#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "interface/delta_rule_params.h"
#include "support/guarded_tensor.h"

namespace deltarelay::testing {

enum class Rule : std::uint8_t { gdn, kda };

enum class Regime : std::uint8_t {
  typical,     ///< Decay rates spread as in a freshly initialised model; independent keys.
  mixed,       ///< Typical, but a quarter of the heads are persistent.
  persistent,  ///< Almost no decay, keys in a 16-dimensional subspace: the incoming state never fades.
  steep,       ///< Log decay down to -30 in one token, beside tokens with none.
  repeated,    ///< Runs of 48 near-identical keys, beta near 1, little decay.
  aligned,     ///< Typical, but all keys share one large component (cosine 0.96), and queries a smaller one.
};

inline constexpr std::array kRules = {Rule::gdn, Rule::kda};
inline constexpr std::array kRegimes = {Regime::typical, Regime::mixed,    Regime::persistent,
                                        Regime::steep,   Regime::repeated, Regime::aligned};
inline constexpr std::array kFloatTypes = {DType::float32, DType::bfloat16, DType::float16};

/// One call of each kernel. The default regime is the one in which a lost or leaked state shows.
struct Case {
  Rule rule = Rule::gdn;
  std::vector<std::int64_t> lengths = {100};
  bool packed = true;  ///< With `cu_seqlens`; else the lengths are equal, and each is a row of the batch.
  std::int64_t padding_before = 0;
  std::int64_t padding_after = 0;
  int key_heads = 1;
  int value_heads = 1;
  int key_dim = 128;
  int value_dim = 128;
  Regime regime = Regime::persistent;

  DType dtype = DType::float32;
  DType gate_dtype = DType::float32;
  DType beta_dtype = DType::float32;
  DType parameter_dtype = DType::float32;  ///< Of A_log and dt_bias.
  DType index_dtype = DType::int32;
  Layout layout = Layout::contiguous;
  Layout state_layout = Layout::contiguous;

  std::optional<float> scale;  ///< 1 / sqrt(K) by default.
  bool normalize_qk = false;
  GateActivation gate = GateActivation::none;
  float lower_bound = -5;
  bool a_log = true;    ///< With a gate activation.
  bool dt_bias = true;  ///< With a gate activation.
  float beta_sigmoid_scale = 0;
  bool allow_fade = false;
  bool batch_invariant = false;

  bool initial_state = true;  ///< And its gradient.
  bool final_state = true;    ///< And its gradient.
  /// The documents that have rows in the states; by default all from the first on.
  std::int64_t first_state = 0;
  std::optional<std::int64_t> state_count;

  bool backward = true;
  bool summaries = false;
  bool transition = true;  ///< With the summaries.
  /// With the summaries: they are of this document alone, and each is shared with the pass that follows it.
  std::optional<std::int64_t> shared_document;
  int threads = 0;
  unsigned seed = 0;

  [[nodiscard]] std::int64_t documents() const { return std::ssize(lengths); }
  [[nodiscard]] std::int64_t batch() const { return packed ? 1 : documents(); }
  /// Over all rows of the batch, padding included.
  [[nodiscard]] std::int64_t total_tokens() const { return boundaries().back() + padding_after; }
  [[nodiscard]] std::vector<std::int64_t> boundaries() const;
  [[nodiscard]] std::int64_t state_rows() const { return state_count.value_or(documents() - first_state); }
  [[nodiscard]] int decay_channels() const { return rule == Rule::kda ? key_dim : 1; }
  [[nodiscard]] float query_scale() const;
  [[nodiscard]] bool has_a_log() const { return gate != GateActivation::none && a_log; }
  [[nodiscard]] bool has_dt_bias() const { return gate != GateActivation::none && dt_bias; }
};

std::ostream& operator<<(std::ostream& stream, const Case& test);

/// Values that their types hold exactly, in the shapes of `DeltaRuleProblem`. Those that a case leaves out are empty.
struct Inputs {
  Values q;
  Values k;
  Values v;
  Values g;
  Values beta;
  Values a_log;
  Values dt_bias;
  Values initial_state;
  Values grad_output;
  Values grad_final_state;
};

/// By name: output, final_state; grad_q, grad_k, grad_v, grad_g, grad_beta, grad_initial_state, grad_a_log,
/// grad_dt_bias; summary_state, summary_transition, summary_gradient. Only those that the case asks for.
using Results = std::map<std::string, Values>;

/// Random inputs in the case's regime. An input with a fused activation is what gives the regime's value after it,
/// as nearly as it can. Padding holds NaN.
Inputs make_inputs(const Case& test);

}  // namespace deltarelay::testing
