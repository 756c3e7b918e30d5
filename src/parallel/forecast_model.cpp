#include "parallel/forecast_model.h"

#include "parallel/forecast_families.h"

namespace deltarelay::parallel {
namespace {

class ModelReader {
 public:
  ModelReader(const SettingsReader& settings, ModelFamily family) : settings_(settings), family_(family) {}

  HybridModel read() {
    const LayerCounts counts = count_layers(settings_, family_);
    model_.hidden = settings_.integer("hidden_size");
    model_.vocabulary = settings_.integer("vocab_size");
    model_.ties_embeddings = settings_.flag_or("tie_word_embeddings", family_ == ModelFamily::lara_mini);
    model_.recurrent.count = counts.recurrent;
    model_.full.count = counts.full;
    model_.sliding.count = counts.sliding;
    if (counts.recurrent > 0) add_recurrent_layers();
    if (counts.full > 0) is_like_kimi(family_) ? add_latent_attention() : add_attention(model_.full, std::nullopt);
    if (counts.sliding > 0) add_attention(model_.sliding, settings_.integer("sliding_window") - 1);
    if (counts.dense > 0) add_mlps(settings_.integer("intermediate_size"), counts.dense, counts.dense, model_.closing);
    if (counts.sparse > 0) add_experts(counts.sparse);
    return model_;
  }

 private:
  [[nodiscard]] int heads(const std::string& key) const { return settings_.integer(key, 1, limits::kHeads); }

  /// OLMo Hybrid may leave these out, for a value that follows from the others.
  [[nodiscard]] int size(const std::string& key, std::int64_t most, std::int64_t derived) const {
    const bool is_derived =
        family_ == ModelFamily::olmo_hybrid && !settings_.has(key) && derived >= 1 && derived <= most;
    return is_derived ? static_cast<int>(derived) : settings_.integer(key, 1, most);
  }

  [[nodiscard]] int key_heads(const std::string& key, int of_heads) const {
    const int count = size(key, limits::kHeads, heads("num_attention_heads"));
    if (of_heads % count != 0) settings_.fail(key, "divide the ", of_heads, " heads");
    return count;
  }

  void read_gdn(RecurrentLayers& layers) const {
    layers.value_heads = size("linear_num_value_heads", limits::kHeads, heads("num_attention_heads"));
    layers.key_heads = key_heads("linear_num_key_heads", layers.value_heads);
    layers.key_dim = size("linear_key_head_dim", limits::kHeadSize, 3 * model_.hidden / (4 * layers.key_heads));
    layers.value_dim = size("linear_value_head_dim", limits::kHeadSize, 2 * layers.key_dim);
  }

  void read_kda(RecurrentLayers& layers) const {
    const bool is_kimi = family_ == ModelFamily::kimi_linear;
    const std::string count =
        is_kimi ? settings_.either("linear_attn_config.num_heads", "linear_num_heads") : "num_attention_heads";
    // Once Bailing is saved, its `head_dim` is that of the rotary part.
    const std::string dim = is_kimi ? settings_.either("linear_attn_config.head_dim", "linear_head_dim")
                                    : settings_.either("linear_head_dim", "head_dim");
    layers.is_kda = true;
    layers.key_heads = layers.value_heads = heads(count);
    layers.key_dim = layers.value_dim = settings_.integer(dim, 1, limits::kHeadSize);
  }

  void add_recurrent_layers() {
    RecurrentLayers& layers = model_.recurrent;
    is_like_kimi(family_) ? read_kda(layers) : read_gdn(layers);
    const int count = layers.count;
    Matrices& inputs = model_.before_mixers;
    inputs.add(model_.hidden, layers.channels() + layers.value_heads, count);  // q, k, v and beta
    if (family_ == ModelFamily::kimi_linear) {  // The decay and the output's gate have a low rank.
      inputs.add(model_.hidden, layers.key_dim, 2 * count);
      inputs.add(layers.key_dim, layers.value_channels(), 2 * count);
    } else {
      inputs.add(model_.hidden,
                 layers.value_channels() + (layers.is_kda ? layers.value_channels() : layers.value_heads), count);
    }
    model_.others.add(layers.value_channels(), model_.hidden, count);
  }

  void add_attention(AttentionLayers& layers, std::optional<int> earlier_keys) {
    const int count = heads("num_attention_heads");
    const int dim = size("head_dim", limits::kHeadSize, model_.hidden / count);
    layers.layer = {count, key_heads("num_key_value_heads", count), dim, dim, causal_window(earlier_keys)};
    const bool is_gated = family_ != ModelFamily::olmo_hybrid && family_ != ModelFamily::lara_mini;
    model_.before_attention.add(model_.hidden, ((is_gated ? 2 : 1) * count + 2 * layers.layer.key_heads) * dim,
                                layers.count);
    if (is_gated) model_.gated_query_weights += 2.0 * count * dim * model_.hidden * layers.count;
    model_.others.add(count * dim, model_.hidden, layers.count);
  }

  void add_latent_attention() {
    const int layers = model_.full.count;
    const int count = heads("num_attention_heads");
    const LatentSizes latent{settings_.integer("kv_lora_rank"),
                             settings_.integer("qk_rope_head_dim", 0, limits::kHeadSize - 1)};
    const int own_dim = settings_.integer("qk_nope_head_dim", 1, limits::kHeadSize - latent.shared_dim);
    const int key_dim = own_dim + latent.shared_dim;
    const int value_dim = settings_.integer("v_head_dim", 1, limits::kHeadSize);
    model_.full.layer = {count, count, key_dim, value_dim, causal_window(std::nullopt), latent};

    const int query_rank = settings_.integer_or("q_lora_rank", 0);
    model_.before_attention.add(model_.hidden, query_rank + latent.rank + latent.shared_dim, layers);
    model_.before_attention.add(query_rank > 0 ? query_rank : model_.hidden, count * key_dim, layers);
    model_.latent_expansions.add(latent.rank, count * (own_dim + value_dim), layers);
    if (family_ == ModelFamily::bailing_hybrid)
      model_.others.add(model_.hidden, count, layers);  // A gate for each head.
    model_.others.add(count * value_dim, model_.hidden, layers);
  }

  void add_mlps(double width, double copies, double used, Matrices& last) {
    model_.others.add(model_.hidden, 2 * width, copies, used);
    last.add(width, model_.hidden, copies, used);
  }

  void add_experts(double layers) {
    const int experts = settings_.integer(settings_.either("num_experts", "num_local_experts"));
    const int used = settings_.integer(settings_.either("num_experts_per_tok", "num_experts_per_token"), 1, experts);
    const double width = settings_.integer("moe_intermediate_size");
    const double shared = is_like_kimi(family_)
                              ? width * settings_.integer(settings_.either("n_shared_experts", "num_shared_experts"), 0)
                              : settings_.integer("shared_expert_intermediate_size", 0);
    model_.others.add(model_.hidden, experts, layers);
    add_mlps(width, layers * experts, layers * used, model_.others);
    if (shared > 0) add_mlps(shared, layers, layers, model_.others);
  }

  const SettingsReader& settings_;
  ModelFamily family_;
  HybridModel model_;
};

}  // namespace

HybridModel model_of(const Settings& settings) {
  const SettingsReader whole(settings, "");
  const SettingsReader text(settings, whole.has("text_config") ? "text_config." : "");
  HybridModel model = ModelReader(text, family_of(text.has("model_type") ? text : whole)).read();
  model.ties_embeddings = whole.flag_or("tie_word_embeddings", model.ties_embeddings);
  return model;
}

}  // namespace deltarelay::parallel
