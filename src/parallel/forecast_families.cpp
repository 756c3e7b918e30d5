#include "parallel/forecast_families.h"

#include <algorithm>
#include <array>
#include <set>

namespace deltarelay::parallel {
namespace {

constexpr int kMostLayers = 65'536;

/// How many of a list with an item for each layer have each of `names`.
std::array<int, 3> count_listed(const SettingsReader& settings, const std::string& key, int layers,
                                const std::vector<std::string>& names) {
  const std::vector<std::string> items = settings.items(key);
  if (std::ssize(items) != layers) settings.fail("num_hidden_layers", "be the ", items.size(), " items of ", key);
  std::array<int, 3> counts{};
  for (const std::string& item : items) ++counts.at(settings.choice(item, names));
  return counts;
}

std::set<int> layer_numbers(const SettingsReader& settings, const std::string& key, int first, int layers) {
  std::set<int> numbers;
  for (const std::string& item : settings.items(key)) numbers.insert(settings.integer(item, first, first + layers - 1));
  return numbers;
}

/// Without `layer_types`, by the rule of the family's configuration class.
int count_full_by_rule(const SettingsReader& settings, ModelFamily family, int layers) {
  switch (family) {
    case ModelFamily::olmo_hybrid:
      return std::max(1, layers / 4);
    case ModelFamily::lara_mini:
      return (layers + 1) / 5;
    case ModelFamily::bailing_hybrid:
      return layers / settings.integer_or("layer_group_size", 6);
    case ModelFamily::kimi_linear: {
      const std::string full = "linear_attn_config.full_attn_layers";
      const std::string recurrent = "linear_attn_config.kda_layers";
      if (!settings.has(full) || !settings.has(recurrent)) return (layers - 1) / 4;
      std::set<int> numbers = layer_numbers(settings, recurrent, 1, layers);
      const int recurrent_layers = static_cast<int>(numbers.size());
      numbers.merge(layer_numbers(settings, full, 1, layers));
      if (std::ssize(numbers) != layers)
        settings.fail("num_hidden_layers", "be the ", numbers.size(), " layers of linear_attn_config");
      return layers - recurrent_layers;
    }
    default:
      return layers / settings.integer_or("full_attention_interval", 4);
  }
}

int count_sparse(const SettingsReader& settings, ModelFamily family, int layers) {
  if (family == ModelFamily::qwen3_5 || family == ModelFamily::olmo_hybrid) return 0;
  if (is_like_kimi(family)) {
    if (settings.has("mlp_layer_types"))
      return count_listed(settings, "mlp_layer_types", layers, {"sparse", "dense"})[0];
    return std::max(
        0, layers - settings.integer_or("first_k_dense_replace", family == ModelFamily::kimi_linear ? 1 : 2, 0));
  }
  if (family != ModelFamily::qwen3_next) return layers;
  if (settings.integer("num_experts", 0) == 0) return 0;
  const int step = settings.integer_or("decoder_sparse_step", 1);
  const auto would_be_sparse = [&](int layer) { return (layer + 1) % step == 0; };
  return layers / step - static_cast<int>(std::ranges::count_if(layer_numbers(settings, "mlp_only_layers", 0, layers),
                                                                would_be_sparse));
}

}  // namespace

ModelFamily family_of(const SettingsReader& settings) {
  // In the order of the enumeration, and then the text models of its first two.
  constexpr std::size_t kFamilies = 7;
  return static_cast<ModelFamily>(
      settings.choice("model_type", {"qwen3_5", "qwen3_5_moe", "qwen3_next", "olmo_hybrid", "lara_mini", "kimi_linear",
                                     "bailing_hybrid", "qwen3_5_text", "qwen3_5_moe_text"}) %
      kFamilies);
}

LayerCounts count_layers(const SettingsReader& settings, ModelFamily family) {
  const int layers = settings.integer("num_hidden_layers", 1, kMostLayers);
  const bool may_slide = family == ModelFamily::lara_mini;
  LayerCounts counts;
  if (settings.has("layer_types")) {
    std::vector<std::string> names{"linear_attention", "full_attention"};
    if (may_slide) names.emplace_back("sliding_attention");
    const std::array<int, 3> listed = count_listed(settings, "layer_types", layers, names);
    counts.full = listed[1];
    counts.sliding = listed[2];
  } else {
    counts.full = count_full_by_rule(settings, family, layers);
    counts.sliding = may_slide ? (layers + 3) / 5 + layers / 5 : 0;  // The second and the last of every five.
  }
  counts.recurrent = layers - counts.full - counts.sliding;
  counts.sparse = count_sparse(settings, family, layers);
  counts.dense = layers - counts.sparse;
  return counts;
}

}  // namespace deltarelay::parallel
