// Bounds the workspace of serving calls by rehearsing the largest, with the strides that cost most.
#include <algorithm>
#include <array>

#include "deltarelay/serving.h"
#include "launch/backends.h"
#include "ops/delta_rule_checks.h"

namespace deltarelay {
namespace {

/// Its sequences are empty padding. Its tensors of floats have addresses and no memory.
class LargestCall {
 public:
  explicit LargestCall(const ServingSizes& sizes) : sizes_(sizes) {}

  template <class Call>
  Call recurrence(const Slots& slots) {
    const std::int64_t tokens = sizes_.tokens;
    const std::int64_t heads = sizes_.value_heads;
    const auto keys = [&] { return spaced(sizes_.dtype, {1, tokens, sizes_.key_heads, sizes_.key_dim}); };
    const auto values = [&] { return spaced(sizes_.dtype, {1, tokens, heads, sizes_.value_dim}); };
    const TensorView g = spaced(DType::float32, {1, tokens, heads, sizes_.key_dim});
    return {{.q = keys(),
             .k = keys(),
             .v = values(),
             .g = sizes_.rule == DeltaRule::kda ? g : g.select(3, 0),
             .beta = spaced(DType::float32, {1, tokens, heads}),
             .initial_state = spaced(DType::bfloat16, {1, heads, sizes_.key_dim, sizes_.value_dim}),
             .cu_seqlens = boundaries(),
             .options = {.rule = sizes_.rule, .batch_invariant = true}},
            slots,
            values()};
  }

  ConvolutionPrefill convolution() {
    const auto tokens = [&] { return spaced(sizes_.dtype, {1, sizes_.tokens, sizes_.channels}); };
    return {{.x = tokens(),
             .weight = spaced(sizes_.dtype, {sizes_.channels, 1}),
             .residual = tokens(),
             .initial_state = spaced(sizes_.dtype, {1, sizes_.channels, 1}),
             .cu_seqlens = boundaries()},
            {.state_indices = padding(1).select(1, 0)},
            tokens()};
  }

  TensorView padding(std::int64_t columns) {
    return {&no_slot_, DType::int64, sizes_.device, 2, {sizes_.sequences, columns}};
  }

 private:
  TensorView boundaries() { return {&zero_, DType::int64, {}, 1, {sizes_.sequences + 1}}; }

  TensorView spaced(DType dtype, std::initializer_list<std::int64_t> shape) {
    TensorView view = TensorView::contiguous(&addresses_.at(used_++), dtype, sizes_.device, shape);
    for (std::int64_t& stride : view.strides) stride *= 2;
    return view;
  }

  const ServingSizes& sizes_;
  std::int64_t no_slot_ = -1;
  std::int64_t zero_ = 0;
  std::array<double, 32> addresses_{};
  std::size_t used_ = 0;
};

void check_sizes(const Checker& check, const ServingSizes& sizes) {
  const auto within = [&](const char* name, std::int64_t size, std::int64_t least, std::int64_t most) {
    if (size < least || size > most) check.fail(name, " must be from ", least, " to ", most, ", got ", size);
  };
  within("key_heads", sizes.key_heads, 1, limits::kHeads);
  within("value_heads", sizes.value_heads, 1, limits::kHeads);
  within("key_dim", sizes.key_dim, 1, limits::kHeadSize);
  within("value_dim", sizes.value_dim, 1, limits::kHeadSize);
  within("channels", sizes.channels, 0, limits::kConvolutionChannels);
  within("tokens", sizes.tokens, 1, limits::kTokens);
  within("sequences", sizes.sequences, 1, limits::kDocuments);
  within("checkpoint_every", sizes.checkpoint_every, 0, limits::kTokens);
  within("tree_tokens", sizes.tree_tokens, 0, limits::kTokens);
}

/// With `batch_invariant` no kernel cuts a sequence, so the rehearsal grows with the sizes. The cuts' memory does not.
std::size_t prefill_bound(const Checker& check, const ServingSizes& sizes, LargestCall& largest, int threads) {
  // A GPU keeps at most one state for each chunk, so more columns than those cost nothing.
  const std::int64_t columns = sizes.checkpoint_every == 0 ? 0
                                                           : std::min(sizes.tokens / sizes.checkpoint_every,
                                                                      sizes.tokens / 64 / sizes.sequences + 1);
  const TensorView stops = columns > 0 ? largest.padding(columns) : TensorView{};
  const auto call = largest.recurrence<DeltaRulePrefill>(
      {.state_indices = largest.padding(1).select(1, 0), .checkpoint_indices = stops, .checkpoint_offsets = stops});
  const std::size_t uncut = workspace_bytes(call, threads);
  DeltaRuleInputs inputs = call.inputs;
  inputs.initial_state = {};
  const Backend backend = backend_for(check, {"device", inputs.k});
  return uncut + backend.delta_rule.most_cut_bytes(CheckedInputs(check.op(), inputs).problem());
}

}  // namespace

std::size_t workspace_bound(const ServingSizes& sizes, int threads) {
  const Checker check("workspace_bound");
  check_sizes(check, sizes);
  LargestCall largest(sizes);
  const TensorView drafts = largest.padding(std::max<std::int64_t>(sizes.tree_tokens, 1));
  const auto decode = largest.recurrence<DeltaRuleDecode>(
      {.state_indices = drafts, .draft_parents = sizes.tree_tokens > 0 ? drafts : TensorView{}});
  return std::max({prefill_bound(check, sizes, largest, threads), workspace_bytes(decode, threads),
                   sizes.channels > 0 ? workspace_bytes(largest.convolution(), threads) : 0});
}

}  // namespace deltarelay
