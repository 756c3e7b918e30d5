// What `workspace_bound` relies on, and which calls need room for summaries.
#include <gtest/gtest.h>

#include "cuda/backend.h"
#include "cuda/delta_rule/passes.h"
#include "machine.h"

namespace deltarelay::cuda {
namespace {

DeltaRuleProblem problem_of(bool kda, int heads, std::int64_t tokens, std::int64_t documents) {
  const auto view = [&](DType dtype, std::int64_t size) {
    return TensorView::contiguous(nullptr, dtype, {DeviceType::cuda, 0}, {1, tokens, heads, size});
  };
  return {.decay_per_channel = kda,
          .batch = 1,
          .tokens = tokens,
          .documents = documents,
          .key_heads = heads,
          .value_heads = heads,
          .key_dim = 128,
          .value_dim = 128,
          .q = view(DType::float16, 128),
          .k = view(DType::float16, 128),
          .v = view(DType::float16, 128),
          .g = view(DType::float32, kda ? 128 : 1),
          .beta = view(DType::float32, 1).select(3, 0),
          .allow_fade = true};
}

PrefillParams prefill_of(const DeltaRuleProblem& problem) {
  return {.problem = problem,
          .sequences = {.count = problem.documents, .tokens = problem.tokens},
          .pool = TensorView::contiguous(nullptr, DType::float32, problem.k.device, {1, problem.value_heads, 128, 128}),
          .output = problem.v};
}

void expect_bounded(const DeltaRuleKernels& kernels, bool kda, int heads, std::int64_t most_tokens) {
  constexpr std::int64_t kDocuments = 40;
  DeltaRuleProblem largest = problem_of(kda, heads, most_tokens, kDocuments);
  largest.batch_invariant = true;
  const std::size_t bound = kernels.workspace_bytes(prefill_of(largest), 1) + kernels.most_cut_bytes(largest);
  for (std::int64_t tokens = most_tokens; tokens > 0; tokens = tokens * 4 / 5) {
    for (const std::int64_t documents : {std::int64_t{1}, std::int64_t{7}, kDocuments}) {
      ASSERT_LE(kernels.workspace_bytes(prefill_of(problem_of(kda, heads, tokens, documents)), 1), bound)
          << heads << " heads, " << tokens << " tokens, " << documents << " documents";
    }
  }
}

/// On an H100.
class Workspace : public ::testing::Test {
 protected:
  void SetUp() override { emulator::set_device(9, 132); }
  void TearDown() override { emulator::set_device(before_.major, before_.multiprocessors); }

 private:
  DeviceProperties before_ = device_properties(0);
};

TEST_F(Workspace, APrefillNeedsNoStateForEachSequence) {
  const auto bytes = [](std::int64_t sequences) {
    return delta_rule_kernels(KernelFamily::fastest)
        .workspace_bytes(prefill_of(problem_of(false, 32, 8'192, sequences)), 1);
  };
  EXPECT_LT(bytes(100), bytes(1) + 100 * 1024);
}

TEST_F(Workspace, WholeRowsOfABatchNeedNoSummaries) {
  const auto bytes = [](std::int64_t rows) {
    DeltaRuleProblem problem = problem_of(false, 32, 4'000, rows);
    problem.batch = rows;
    return delta_rule_kernels(KernelFamily::fastest).range_summary_bytes(problem);
  };
  EXPECT_EQ(bytes(8), 0U);
  EXPECT_GT(bytes(7), 0U);
}

TEST_F(Workspace, OnlyKdaCutsABackwardOf512Tokens) {
  const DeltaRuleKernels& kernels = delta_rule_kernels(KernelFamily::fastest);
  EXPECT_GT(kernels.range_summary_bytes(problem_of(true, 32, 512, 1)), 0U);
  EXPECT_EQ(kernels.range_summary_bytes(problem_of(false, 32, 512, 1)), 0U);
}

// A summary would look for the end of a first document.
TEST_F(Workspace, PaddingAloneIsNotCut) {
  const DeltaRuleKernels& kernels = delta_rule_kernels(KernelFamily::fastest);
  EXPECT_EQ(kernels.range_summary_bytes(problem_of(false, 32, 1'024, 0)), 0U);
  EXPECT_EQ(kernels.range_summary_bytes(problem_of(false, 96, 32'768, 0)), 0U);
}

TEST_F(Workspace, ManyHeadsCutAForwardLaterThanFew) {
  const auto ranges = [](int heads, std::int64_t tokens) {
    return choose_ranges(device_problem(problem_of(false, heads, tokens, 1)), heads, 132);
  };
  EXPECT_EQ(ranges(4, 1'024), 4);
  EXPECT_EQ(ranges(32, 1'024), 1);
  EXPECT_EQ(ranges(32, 2'048), 4);
}

TEST_F(Workspace, NoSmallerCallNeedsMoreThanTheBound) {
  for (const int major : {9, 8}) {
    emulator::set_device(major, 132);
    const DeltaRuleKernels& kernels = delta_rule_kernels(KernelFamily::fastest);
    for (const int heads : {1, 5, 32, 2'000}) {
      for (const std::int64_t tokens : {300, 8'192, 1'000'000}) {
        for (const bool kda : {false, true}) {
          expect_bounded(kernels, kda, heads, tokens);
        }
      }
    }
  }
}

}  // namespace
}  // namespace deltarelay::cuda
