#include "parallel/forecast_step.h"

#include <algorithm>

#include "parallel/forecast.h"
#include "parallel/forecast_checks.h"
#include "parallel/forecast_rates.h"

namespace deltarelay::parallel {
namespace {

/// How many more forwards a step runs of each part.
struct Repeats {
  int layers = 0;
  int before_mixers = 0;
  int before_attention = 0;
  int attention = 0;
  int recurrence = 0;      ///< Within the mixer's own backward.
  int gate_gradients = 0;  ///< Backwards: of a query's projection, for the gate that it also makes.
};

Repeats repeats_of(const Checker& check, const std::string& checkpointing, bool is_split) {
  if (checkpointing == "none") return {.recurrence = 1};
  if (checkpointing == "layers")
    return {.layers = 1, .before_mixers = 1, .before_attention = 1, .attention = 1, .recurrence = 1};
  if (checkpointing != "low_memory")
    check.fail("checkpointing must be 'low_memory', 'layers' or 'none', got '", checkpointing, "'");
  if (!is_split) return {.layers = 1, .before_mixers = 1, .before_attention = 1};
  // The slices have checkpoints within the layer's. An attention layer's slices also project again after they have met.
  return {.layers = 1, .before_mixers = 2, .before_attention = 4, .recurrence = 1, .gate_gradients = 1};
}

/// The matrices that one token meets, in one forward and in the repeated ones.
struct TokenWork {
  double weights = 0;
  double repeated_weights = 0;
  double outputs = 0;
  double repeated_outputs = 0;

  void add(const Matrices& matrices, int repeats) {
    weights += matrices.used_weights;
    repeated_weights += repeats * matrices.used_weights;
    outputs += matrices.outputs;
    repeated_outputs += repeats * matrices.outputs;
  }
};

TokenWork token_work(const HybridModel& model, const Repeats& repeats, bool is_split) {
  TokenWork work;
  work.add(model.before_mixers, repeats.before_mixers);
  work.add(model.before_attention, repeats.before_attention);
  if (!is_split) work.add(model.latent_expansions, repeats.before_attention);
  work.add(model.others, repeats.layers);
  work.add(model.closing, 0);
  return work;
}

double parameters_of(const HybridModel& model) {
  double count = (model.ties_embeddings ? 1.0 : 2.0) * model.hidden * model.vocabulary;
  for (const Matrices& each :
       {model.before_mixers, model.before_attention, model.latent_expansions, model.closing, model.others}) {
    count += each.weights;
  }
  return count;
}

/// The convolution moves two tensors in a forward and three in a backward, and the gated norm three and five.
PassSeconds around_recurrence(const RecurrentLayers& layers) {
  return (PassSeconds{2, 3} * layers.channels() + PassSeconds{3, 5} * layers.value_channels()) *
         (kTokenBytes / rates::kBytesPerSecond);
}

/// Forecasts layers on one split of the tokens.
struct SplitLayers {
  const std::vector<std::int64_t>& boundaries;
  int ranks;
  const ContextOptions& options;
  const Costs& costs;

  /// Of all these layers.
  struct AttentionSeconds {
    double forward = 0;
    double kernels = 0;
    double waiting = 0;
  };

  [[nodiscard]] AttentionSeconds attention(AttentionLayers layers, bool is_frozen) const {
    if (layers.count == 0) return {};
    if (ranks == 1) layers.layer.latent.reset();
    if (layers.layer.latent) layers.layer.latent->is_frozen = is_frozen;
    const AttentionForecast one = forecast(boundaries, ranks, options, layers.layer, costs);
    return {layers.count * one.forward_seconds,
            layers.count * (one.forward_seconds + one.backward_seconds - one.waiting_seconds),
            layers.count * one.waiting_seconds};
  }

  /// The messages of the recurrence, and the convolution's halo, which costs little more than its latency.
  [[nodiscard]] PassSeconds states(const RecurrentLayers& layers, bool has_cuts) const {
    if (layers.count == 0) return {};
    check_heads(Checker("plan"), layers.key_heads, "ulysses_degree", options.ulysses_degree);
    Costs own = costs;
    own.value_heads = layers.value_heads;
    own.key_dim = layers.key_dim;
    own.value_dim = layers.value_dim;
    const Forecast one = forecast(boundaries, ranks, options, own);
    const double halo = has_cuts ? costs.wire(0, ranks - 1).latency_seconds : 0;
    return PassSeconds{one.forward.seconds + halo, one.backward.seconds + halo} * layers.count;
  }
};

}  // namespace

StepForecast forecast(std::vector<std::int64_t> boundaries, int ranks, const ContextOptions& options,
                      const HybridModel& model, const StepOptions& step, const Costs& costs) {
  const Checker check("plan");
  const Layout layout = layout_of(check, boundaries, ranks, options, costs);
  if (layout.tokens == 0) check.fail("a step must have tokens, got none");
  const double tokens = std::ranges::max_element(layout.shards, {}, &Shard::tokens)->tokens();
  const bool has_cuts = !layout.chains.empty();
  const Repeats repeats = repeats_of(check, step.checkpointing, ranks > 1);

  const SplitLayers split{boundaries, ranks, options, costs};
  const auto full = split.attention(model.full, step.is_frozen);
  const auto sliding = split.attention(model.sliding, step.is_frozen);

  const RecurrentLayers& recurrent = model.recurrent;
  const PassSeconds recurrences = rates::recurrence(recurrent.is_kda, recurrent.key_dim, recurrent.value_dim) *
                                  (tokens * recurrent.value_heads * recurrent.count);
  const PassSeconds mixers = recurrences + around_recurrence(recurrent) * (tokens * recurrent.count);
  const PassSeconds states =
      split.states(recurrent, has_cuts) + recurrences * (has_cuts ? rates::summaries_share(recurrent.is_kda) : 0);

  const TokenWork work = token_work(model, repeats, ranks > 1);
  const double products = step.is_frozen ? 2 : 3;  // The forward's, and one for each gradient.
  const double layer_flop = 2 * tokens * products * work.weights;
  const double repeated_flop =
      2 * tokens * (work.repeated_weights + repeats.gate_gradients * (products - 1) * model.gated_query_weights);
  const double head_flop = 2 * tokens * products * model.hidden * model.vocabulary;
  const double loss = 3 * tokens * model.vocabulary * kTokenBytes / rates::kBytesPerSecond;
  const PassSeconds elementwise = rates::kElementwisePerOutput * tokens;
  const double recomputation = repeated_flop / rates::kFlopPerSecond + elementwise.forward * work.repeated_outputs +
                               repeats.layers * (mixers.forward + states.forward) +
                               repeats.recurrence * (recurrences.forward + states.forward) +
                               repeats.attention * (full.forward + sliding.forward);

  StepForecast result{.parameters = parameters_of(model), .product_flop = layer_flop + repeated_flop + head_flop};
  // An all-reduce is a reduce-scatter and an all-gather, which move the same bytes.
  const double reduction = 2 * costs.all_gather_seconds(ranks, result.parameters * kTokenBytes / ranks);
  result.parts = {{"attention", full.kernels},
                  {"sliding attention", sliding.kernels},
                  {"attention's waiting", full.waiting + sliding.waiting},
                  {"matrix products", layer_flop / rates::kFlopPerSecond},
                  {"head", head_flop / rates::kFlopPerSecond + loss},
                  {"mixers", mixers.both()},
                  {"state passing", states.both()},
                  {"elementwise", elementwise.both() * work.outputs},
                  {"recomputation", recomputation},
                  {"gradients' reduction", step.is_frozen ? 0 : reduction}};
  for (const StepPart& part : result.parts) result.seconds += part.seconds;
  result.slowest = std::ranges::max(result.parts, {}, &StepPart::seconds);
  return result;
}

}  // namespace deltarelay::parallel
