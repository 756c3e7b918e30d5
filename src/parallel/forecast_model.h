// The sizes of a hybrid model that set the time of its step, from a configuration of transformers.
#pragma once

#include "parallel/forecast_attention.h"
#include "parallel/forecast_settings.h"

namespace deltarelay::parallel {

/// Sums over some weight matrices.
struct Matrices {
  double weights = 0;
  double used_weights = 0;  ///< By one token.
  double outputs = 0;       ///< Of one token.

  /// `copies` matrices, of which a token meets `used`.
  void add(double inputs, double each_outputs, double copies, double used) {
    weights += copies * inputs * each_outputs;
    used_weights += used * inputs * each_outputs;
    outputs += used * each_outputs;
  }
  void add(double inputs, double each_outputs, double copies) { add(inputs, each_outputs, copies, copies); }
};

struct RecurrentLayers {
  int count = 0;
  bool is_kda = false;
  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;

  [[nodiscard]] double value_channels() const { return 1.0 * value_heads * value_dim; }
  [[nodiscard]] double channels() const { return 2.0 * key_heads * key_dim + value_channels(); }
};

struct AttentionLayers {
  int count = 0;
  AttentionLayer layer;
};

struct HybridModel {
  int hidden = 0;
  int vocabulary = 0;
  bool ties_embeddings = false;
  RecurrentLayers recurrent;
  AttentionLayers full;
  AttentionLayers sliding;
  // The matrices of all layers, by how often a step repeats them.
  Matrices before_mixers;
  Matrices before_attention;
  Matrices latent_expansions;
  Matrices closing;  ///< The last of each dense MLP. A checkpoint's second run stops before it.
  Matrices others;
  double gated_query_weights = 0;  ///< Those of `before_attention` that also make the gate of its output.
};

DELTARELAY_API HybridModel model_of(const Settings& settings);

}  // namespace deltarelay::parallel
