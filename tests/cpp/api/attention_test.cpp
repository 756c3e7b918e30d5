#include <gtest/gtest.h>

#include "deltarelay/deltarelay.h"
#include "test_memory.h"

namespace deltarelay {
namespace {

/// With equal scores, each output is the mean of the values that its query sees.
AttentionForward mean_of(Memory& memory, const std::vector<float>& values, const AttentionOptions& options) {
  const std::int64_t keys = std::ssize(values);
  return {.inputs = {.q = memory.tensor({3, 1, 1}, {2}),
                     .k = memory.tensor({keys, 1, 1}, {1}),
                     .v = memory.tensor({keys, 1, 1}, values),
                     .options = options},
          .result = {memory.tensor({3, 1, 1}), memory.tensor({3, 1}), memory.tensor({3, 1})}};
}

TEST(AttentionApi, RunsAForwardAndABackward) {
  Memory memory;
  const AttentionForward forward = mean_of(memory, {6, 2, 1}, {.causal = true, .window_left = 1});
  memory.run_with_workspace(forward);
  expect_near(values_of(forward.result.output), {6, 4, 1.5});
  expect_near(values_of(forward.result.row_max), {2, 2, 2});
  expect_near(values_of(forward.result.row_sum), {1, 2, 2});

  const AttentionBackward backward{.inputs = forward.inputs,
                                   .result = forward.result,
                                   .grad_output = memory.tensor({3, 1, 1}, {1}),
                                   .grad_q = memory.tensor({3, 1, 1}),
                                   .grad_k = memory.tensor({3, 1, 1}),
                                   .grad_v = memory.tensor({3, 1, 1})};
  memory.run_with_workspace(backward);
  expect_near(values_of(backward.grad_q), {0, 0, 0});
  expect_near(values_of(backward.grad_k), {2, -1.5, -0.5});
  expect_near(values_of(backward.grad_v), {1.5, 1, 0.5});
}

TEST(AttentionApi, MergesInPlaceIntoTheFirstResultOnly) {
  Memory memory;
  const AttentionForward first = mean_of(memory, {6, 2}, {.causal = true});
  const AttentionForward second = mean_of(memory, {1}, {});
  memory.run_with_workspace(first);
  memory.run_with_workspace(second);
  EXPECT_THROW(run(AttentionMerge{first.result, second.result, second.result}, {}), ValueError);
  run(AttentionMerge{first.result, second.result, first.result}, {});
  expect_near(values_of(first.result.output), {1, 3.5, 3});
  expect_near(values_of(first.result.row_sum), {1, 2, 3});
}

TEST(AttentionApi, WritesNothingWithoutItsWorkspace) {
  Memory memory;
  const AttentionForward forward = mean_of(memory, {6, 2, 1}, {});
  EXPECT_THROW(run(forward, {}), ValueError);
  expect_near(values_of(forward.result.output), {kUnwritten, kUnwritten, kUnwritten});
}

}  // namespace
}  // namespace deltarelay
