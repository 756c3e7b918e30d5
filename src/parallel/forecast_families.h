// What differs between the families of transformers, and which kind each of a model's layers is.
#pragma once

#include <cstdint>

#include "parallel/forecast_settings.h"

namespace deltarelay::parallel {

enum class ModelFamily : std::uint8_t {
  qwen3_5,
  qwen3_5_moe,
  qwen3_next,
  olmo_hybrid,
  lara_mini,
  kimi_linear,
  bailing_hybrid
};

ModelFamily family_of(const SettingsReader& settings);

/// Such a family has KDA and latent attention.
inline bool is_like_kimi(ModelFamily family) {
  return family == ModelFamily::kimi_linear || family == ModelFamily::bailing_hybrid;
}

struct LayerCounts {
  int recurrent = 0;
  int full = 0;
  int sliding = 0;
  int dense = 0;
  int sparse = 0;
};

LayerCounts count_layers(const SettingsReader& settings, ModelFamily family);

}  // namespace deltarelay::parallel
