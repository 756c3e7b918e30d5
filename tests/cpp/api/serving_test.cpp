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

}  // namespace
}  // namespace deltarelay
