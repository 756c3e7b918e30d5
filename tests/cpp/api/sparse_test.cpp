#include "deltarelay/sparse.h"

#include <cmath>

#include "deltarelay/error.h"
#include "test_memory.h"

namespace deltarelay {
namespace {

using Indices = std::vector<std::int32_t>;

TensorView in_two_columns(Indices& indices) {
  return TensorView::contiguous(indices.data(), DType::int32, {}, {std::ssize(indices) / 2, 2});
}

/// Five tokens in groups of two, whose scores are 1 and 3.
Indexer two_groups(Memory& memory) {
  return {memory.tensor({5, 1, 1}, {1}), memory.tensor({5, 1}, {NAN, 1, NAN, 3, NAN})};
}

/// With equal scores, each output is the mean of the values that its query sees.
SparseAttentionForward mean_over(Memory& memory, Indices& indices) {
  return {.inputs = {.q = memory.tensor({5, 1, 1}, {0}),
                     .k = memory.tensor({5, 1, 1}, {1}),
                     .v = memory.tensor({5, 1, 1}, {2, 4, 6, 8, 13}),
                     .indices = in_two_columns(indices),
                     .groups = {.size = 2}},
          .result = {memory.tensor({5, 1, 1}), memory.tensor({5, 1}), memory.tensor({5, 1})}};
}

TEST(SparseApi, SelectsAndAttends) {
  Memory memory;
  Indices indices(10);
  const SelectKeys selection{
      .indexer = two_groups(memory), .groups = {.size = 2}, .budget = 2, .indices = in_two_columns(indices)};
  EXPECT_EQ(output_shape(selection), (std::array<std::int64_t, 2>{5, 2}));
  memory.run_with_workspace(selection);
  EXPECT_EQ(indices, (Indices{0, -1, 0, -1, 0, 1, 1, -1, 1, 2}));

  const SparseAttentionForward forward = mean_over(memory, indices);
  memory.run_with_workspace(forward);
  expect_near(values_of(forward.result.output), {2, 3, 4, 7, 9});

  const auto rows = [&] { return memory.tensor({5, 1, 1}, {6}); };
  const SparseAttentionBackward backward{forward.inputs, forward.result, rows(), rows(), rows(), rows()};
  memory.run_with_workspace(backward);
  expect_near(values_of(backward.grad_v), {11, 5, 7, 5, 2});
}

TEST(SparseApi, TheLossComparesTheScoresWithAttention) {
  Memory memory;
  const IndexerLossForward forward{.inputs = {.indexer = two_groups(memory),
                                              .q = memory.tensor({5, 1, 1}, {0}),
                                              .k = memory.tensor({5, 1, 1}, {1}),
                                              .row_max = memory.tensor({5, 1}, {0}),
                                              .row_sum = memory.tensor({5, 1}, {1, 2, 3, 4, 5}),
                                              .groups = {.size = 2}},
                                   .loss = memory.tensor({5}),
                                   .statistics = memory.tensor({5, 3})};
  memory.run_with_workspace(forward);
  const float loss = std::log(std::cosh(1.0F));
  expect_near(values_of(forward.loss), {0, 0, 0, loss, loss});

  IndexerLossBackward backward{forward.inputs, forward.statistics, memory.tensor({5}, {1}), memory.tensor({5, 1, 1}),
                               memory.tensor({5, 1})};
  memory.run_with_workspace(backward);
  const float slope = std::tanh(1.0F);
  expect_near(values_of(backward.grad_k), {0, -slope, 0, slope, 0});
  backward.grad_weights = memory.tensor({5, 1});
  EXPECT_THROW(workspace_bytes(backward), ValueError);
}

TEST(SparseApi, ABadIndexIsRefusedBeforeAnyWrite) {
  Memory memory;
  Indices indices{0, -1, 0, -1, 0, 1, 1, -1, 1, 3};
  const SparseAttentionForward forward = mean_over(memory, indices);
  EXPECT_THROW(memory.run_with_workspace(forward), ValueError);
  expect_near(values_of(forward.result.output), std::vector<float>(5, kUnwritten));
}

TEST(SparseApi, WorkspacesAreLinearInTheTokens) {
  const auto bytes = [](std::int64_t tokens) {
    Memory memory;
    const auto rows = [&] { return memory.tensor({tokens, 1, 1}); };
    const auto column = [&] { return memory.tensor({tokens, 1}); };
    Indices indices(2 * tokens);
    const Indexer indexer{rows(), column()};
    const SparseAttentionInputs attention{rows(), rows(), rows(), in_two_columns(indices)};
    return workspace_bytes(SelectKeys{.indexer = indexer, .budget = 2, .indices = attention.indices}, 1) +
           workspace_bytes(
               SparseAttentionBackward{attention, {rows(), column(), column()}, rows(), rows(), rows(), rows()}, 1) +
           workspace_bytes(
               IndexerLossForward{
                   {indexer, rows(), rows(), column(), column()}, memory.tensor({tokens}), memory.tensor({tokens, 3})},
               1);
  };
  EXPECT_LE(bytes(1 << 16), 16 * bytes(1 << 12));
}

}  // namespace
}  // namespace deltarelay
