#include "deltarelay/serving.h"

#include "deltarelay/error.h"
#include "test_memory.h"

namespace deltarelay {
namespace {

TEST(WorkspaceBound, CoversTheLargestCallOfEachKind) {
  constexpr std::int64_t kTokens = 24;
  ServingSizes sizes{.dtype = DType::float32,
                     .key_heads = 1,
                     .value_heads = 2,
                     .key_dim = 64,
                     .value_dim = 64,
                     .tokens = kTokens,
                     .sequences = 1};
  Memory memory;
  std::vector<std::int64_t> zeros(kTokens);
  const TensorView first = TensorView::contiguous(zeros.data(), DType::int64, {}, {1});
  const TensorView parents = TensorView::contiguous(zeros.data(), DType::int64, {}, {1, kTokens});
  const auto tokens = [&](std::int64_t heads) { return memory.tensor({1, kTokens, heads, 64}); };
  const DeltaRuleInputs inputs{tokens(1),
                               tokens(1),
                               tokens(2),
                               memory.tensor({1, kTokens, 2}),
                               memory.tensor({1, kTokens, 2}),
                               memory.tensor({1, 2, 64, 64})};
  // Each call needs more than the one before, so each size is seen to count.
  const auto expect_covered = [&](const auto& call, std::int64_t ServingSizes::*size, std::int64_t value) {
    EXPECT_LT(workspace_bound(sizes, 3), workspace_bytes(call, 3));
    sizes.*size = value;
    EXPECT_GE(workspace_bound(sizes, 3), workspace_bytes(call, 3));
  };
  EXPECT_EQ(workspace_bound(sizes, 3), workspace_bytes(DeltaRulePrefill{inputs, {first}, tokens(2)}, 3));
  const Slots checkpoint{
      .state_indices = first, .checkpoint_offsets = first, .checkpoint_states = memory.tensor({1, 2, 64, 64})};
  expect_covered(DeltaRulePrefill{inputs, checkpoint, tokens(2)}, &ServingSizes::checkpoint_every, 1);
  const Slots tree{
      .state_indices = first, .draft_states = memory.tensor({1, kTokens, 2, 64, 64}), .draft_parents = parents};
  expect_covered(DeltaRuleDecode{inputs, tree, tokens(2)}, &ServingSizes::tree_tokens, kTokens);
  constexpr std::int64_t kChannels = 8'192;
  const auto strided = [&] { return memory.tensor({1, kChannels, kTokens}).transpose(1, 2); };
  const ConvolutionInputs convolution{
      strided(), memory.tensor({kChannels, 4}), {}, strided(), memory.tensor({1, kChannels, 3})};
  expect_covered(ConvolutionUpdate{convolution, {first}, strided()}, &ServingSizes::channels, kChannels);

  sizes.tokens = -1;
  EXPECT_THROW(workspace_bound(sizes), ValueError);
}

}  // namespace
}  // namespace deltarelay
