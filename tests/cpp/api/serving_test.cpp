#include "deltarelay/serving.h"

#include <string>

#include "deltarelay/error.h"
#include "test_memory.h"

namespace deltarelay {
namespace {

/// Views that no check reads, so they need no GPU.
class OnGpu : public testing::Test {
 protected:
  TensorView view(std::initializer_list<std::int64_t> shape, DType dtype = DType::float32) {
    return TensorView::contiguous(&addresses_.at(used_++), dtype, {DeviceType::cuda, 0}, shape);
  }

  TensorView indices(std::initializer_list<std::int64_t> shape) { return view(shape, DType::int32); }

  template <class Call>
  Call recurrence(Slots slots, DType pool = DType::float32) {
    slots.state_indices = indices({1});
    return {{view({1, 2, 1, 4}), view({1, 2, 1, 4}), view({1, 2, 1, 4}), view({1, 2, 1}), view({1, 2, 1}),
             view({3, 1, 4, 4}, pool)},
            slots,
            view({1, 2, 1, 4})};
  }

  ConvolutionUpdate convolution(Slots slots, std::int64_t columns) {
    slots.state_indices = indices({1});
    return {
        {.x = view({1, 2, 8}), .weight = view({8, 4}), .initial_state = view({3, 8, columns})}, slots, view({1, 2, 8})};
  }

  template <class Call>
  static void expect_refusal(const Call& call, const std::string& option) {
    try {
      run(call, {});
      ADD_FAILURE() << option << " was not refused";
    } catch (const ValueError& error) {
      EXPECT_NE(std::string(error.what()).find(": " + option + " runs only on the CPU"), std::string::npos)
          << error.what();
    }
  }

 private:
  std::array<double, 128> addresses_{};
  std::size_t used_ = 0;
};

TEST_F(OnGpu, WhatHasNoKernelIsRefusedByName) {
  expect_refusal(recurrence<DeltaRuleDecode>({}, DType::bfloat16), "initial_state of type bfloat16");
  expect_refusal(recurrence<DeltaRulePrefill>({.padding_slot = 0}), "padding_slot = 0");
  expect_refusal(recurrence<DeltaRulePrefill>({.checkpoint_indices = indices({1}), .checkpoint_offsets = indices({1})}),
                 "checkpoint_offsets");
  expect_refusal(
      recurrence<DeltaRulePrefill>(
          {.checkpoint_indices = indices({1, 1}), .checkpoint_every = 1, .checkpoint_states = view({1, 1, 4, 4})}),
      "checkpoint_states");
  expect_refusal(recurrence<DeltaRuleDecode>({.draft_states = view({1, 2, 1, 4, 4})}), "draft_states");
  auto tree = recurrence<DeltaRuleDecode>({.draft_parents = indices({1, 2})});
  tree.slots.state_indices = indices({1, 2});
  expect_refusal(tree, "draft_parents");
  expect_refusal(convolution({}, 3), "cache with 3 columns for W = 4");
  expect_refusal(convolution({.history_first = true}, 4), "history_first");
}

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
