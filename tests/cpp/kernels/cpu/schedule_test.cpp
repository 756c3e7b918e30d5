#include "cpu/delta_rule/schedule.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <set>
#include <vector>

namespace deltarelay::cpu {
namespace {

DeltaRuleProblem packed_problem(std::vector<std::int64_t>& boundaries, int key_heads, int value_heads) {
  return {.batch = 1,
          .tokens = boundaries.back(),
          .documents = std::ssize(boundaries) - 1,
          .key_heads = key_heads,
          .value_heads = value_heads,
          .key_dim = 128,
          .value_dim = 128,
          .cu_seqlens = TensorView::contiguous(boundaries.data(), DType::int64, {}, {std::ssize(boundaries)})};
}

TEST(CpuSchedule, ChainsAreCutOnlyAsFarAsThreadsNeed) {
  std::vector<std::int64_t> boundaries = {0, 4096};
  const DeltaRuleProblem problem = packed_problem(boundaries, 4, 8);
  const auto tasks = [&](int threads) {
    return schedule_chains(problem, list_documents(problem), threads, true).size();
  };
  EXPECT_EQ(tasks(2), 4U);
  EXPECT_EQ(tasks(8), 8U);
  EXPECT_EQ(tasks(32), 32U);
  EXPECT_EQ(tasks(1000), 64U);
}

TEST(CpuSchedule, OnlyALongDocumentIsSplitForTheBackward) {
  std::vector<std::int64_t> boundaries = {0, 300, 4396};
  const DeltaRuleProblem problem = packed_problem(boundaries, 1, 2);
  EXPECT_TRUE(schedule_backward(problem, list_documents(problem), 1).boundaries.empty());
  const BackwardSchedule schedule = schedule_backward(problem, list_documents(problem), 8);
  EXPECT_EQ(schedule.segments.size(), 1U + 4096 / kSegmentTokens);
  ASSERT_EQ(schedule.boundaries.size(), 8U);
  for (const ChainTask& task : schedule.boundaries) EXPECT_EQ(task.document.index, 1);
}

TEST(CpuSchedule, NoTwoSegmentsShareASlot) {
  std::vector<std::int64_t> boundaries = {0};
  for (std::int64_t index = 0; index < 2000; ++index) boundaries.push_back(boundaries.back() + index * index % 771);
  const DeltaRuleProblem problem = packed_problem(boundaries, 1, 1);
  std::set<std::int64_t> checkpoints;
  std::set<std::int64_t> segments;
  for (const Document& document : list_documents(problem)) {
    for (std::int64_t segment = 0; segment < document.segments() && document.length > 0; ++segment) {
      ASSERT_TRUE(segments.insert(document.segment_slot(segment)).second);
      ASSERT_TRUE(segment == 0 || checkpoints.insert(document.checkpoint_slot(segment)).second);
    }
  }
  EXPECT_GE(*checkpoints.begin(), 0);
  EXPECT_LT(*checkpoints.rbegin(), (problem.tokens - 1) / kSegmentTokens);
  EXPECT_LT(*segments.rbegin(), problem.documents + problem.tokens / kSegmentTokens);
}

}  // namespace
}  // namespace deltarelay::cpu
