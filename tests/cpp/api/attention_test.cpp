#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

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

/// One of many ranks that all say the same. It serves to build a context.
struct Echo final : Communicator {
  Echo(int own, int all) : own_rank(own), ranks(all) {}

  [[nodiscard]] int rank() const override { return own_rank; }
  [[nodiscard]] int size() const override { return ranks; }
  void all_gather(const TensorView& gathered, const TensorView& contribution, void* /*stream*/) override {
    for (std::int64_t offset = 0; offset < gathered.elements(); offset += contribution.elements()) {
      std::memcpy(static_cast<std::byte*>(gathered.data) + offset, contribution.data, contribution.elements());
    }
  }
  void exchange(std::span<const Message> /*sends*/, std::span<const Message> /*receives*/, void* /*stream*/) override {
    FAIL() << "sizing a call sends nothing";
  }

  int own_rank;
  int ranks;
};

/// Of a causal backward on one document, with 512 tokens on each rank.
std::size_t largest_workspace(int ranks, const char* method) {
  constexpr std::int64_t kTokens = 512;
  Memory memory;
  const auto tokens = [&] { return memory.tensor({kTokens, 2, 64}); };
  AttentionBackward local{.inputs = {.q = tokens(), .k = tokens(), .v = tokens(), .options = {.causal = true}},
                          .result = {tokens(), memory.tensor({kTokens, 2}), memory.tensor({kTokens, 2})},
                          .grad_output = tokens(),
                          .grad_q = tokens(),
                          .grad_k = tokens(),
                          .grad_v = tokens()};
  std::array<std::int64_t, 2> boundaries{0, kTokens * ranks};
  std::size_t largest = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const Context context(TensorView::contiguous(boundaries.data(), DType::int64, {}, {2}),
                          std::make_shared<Echo>(rank, ranks), {.attention_method = method, .watch_calls = false});
    local.inputs.context = &context;
    largest = std::max(largest, workspace_bytes(local, 1));
  }
  return largest;
}

/// The key is 0 and the value twice the latent, so the output is the mean of the values that a query sees.
TEST(AttentionApi, LatentKeysAreExpandedByTheCaller) {
  Memory memory;
  const auto at = [](const TensorView& view, int row) -> float& { return static_cast<float*>(view.data)[row]; };
  LatentKeys keys{.latent = memory.tensor({2, 1}, {3, 1}), .value_size = 1};
  keys.expand = [&](const LatentRows& rows) {
    for (const int row : {0, 1}) {
      at(rows.k, row) = 0;
      at(rows.v, row) = 2 * at(rows.latent, row);
    }
  };
  AttentionForward forward{.inputs = {.q = memory.tensor({2, 1, 1}, {1}), .options = {.causal = true}, .latent = &keys},
                           .result = {memory.tensor({2, 1, 1}), memory.tensor({2, 1}), memory.tensor({2, 1})}};
  EXPECT_THROW(memory.run_with_workspace(forward), ValueError);  // It has no context.

  std::array<std::int64_t, 2> boundaries{0, 2};
  const Context context(TensorView::contiguous(boundaries.data(), DType::int64, {}, {2}), std::make_shared<Echo>(0, 1),
                        {});
  forward.inputs.context = &context;
  memory.run_with_workspace(forward);
  EXPECT_FLOAT_EQ(at(forward.result.output, 0), 6);
  EXPECT_FLOAT_EQ(at(forward.result.output, 1), 4);

  const AttentionBackward backward{.inputs = forward.inputs,
                                   .result = forward.result,
                                   .grad_output = memory.tensor({2, 1, 1}, {1}),
                                   .grad_q = memory.tensor({2, 1, 1}),
                                   .grad_latent = memory.tensor({2, 1})};
  EXPECT_THROW(memory.run_with_workspace(backward), ValueError);  // It cannot contract.
  keys.contract = [&](const LatentRows& rows) {
    for (const int row : {0, 1}) at(rows.grad_latent, row) = 2 * at(rows.grad_v, row);
  };
  memory.run_with_workspace(backward);
  EXPECT_FLOAT_EQ(at(backward.grad_latent, 0), 3);
  EXPECT_FLOAT_EQ(at(backward.grad_latent, 1), 1);
}

TEST(AttentionApi, TheWorkspaceOfARingDoesNotGrowWithTheRanks) {
  EXPECT_LE(largest_workspace(64, "ring"), largest_workspace(8, "ring"));
  EXPECT_GT(largest_workspace(64, "allgather"), 4 * largest_workspace(8, "allgather"));
}

}  // namespace
}  // namespace deltarelay
