// Where the kernels cut the slots into ranges.
#include "cuda/delta_rule/schedule.cuh"

#include <gtest/gtest.h>

#include <random>
#include <utility>
#include <vector>

#include "cuda/delta_rule/fixed_cuts.h"

namespace deltarelay::cuda {
namespace {

// A summary's parts must end where the scan's ranges do.
TEST(ChunkSchedule, CutsAreTheExactQuotients) {
  for (const int slots : {1, 7, 513, 65'537, (1 << 26) - 1, 1 << 26}) {
    for (const int ranges : {1, 3, 132, 528, 2'111, 65'535}) {
      ChunkSchedule schedule{.slots = slots};
      schedule.set_ranges(ranges);
      for (int index = 0; index <= ranges; ++index) {
        ASSERT_EQ(Range::cut(schedule, index), std::int64_t{slots} * index / ranges) << slots << " / " << ranges;
      }
    }
  }
}

/// The cuts that fall within a document: its index, and its tokens before the cut.
std::vector<std::pair<int, int>> fixed_cuts(const std::vector<int>& boundaries, int tokens, int wanted_ranges) {
  const int documents = static_cast<int>(boundaries.size()) - 1;
  Problem problem{.schedule = {.bounds = integers_of(TensorView::contiguous(const_cast<int*>(boundaries.data()),
                                                                            DType::int32, {}, {documents + 1})),
                               .documents = documents,
                               .row_tokens = tokens,
                               .slots = tokens / kChunk + documents,
                               .uncut = true},
                  .tokens = tokens};
  std::vector<int> memory(4096);
  Arena arena({memory.data(), memory.size() * sizeof(int)});
  write_fixed_cuts(plan_fixed_cuts(problem, wanted_ranges, arena), nullptr);
  const ChunkSchedule& schedule = problem.schedule;
  EXPECT_EQ(Range::cut(schedule, 0), 0);
  EXPECT_EQ(Range::cut(schedule, schedule.ranges), schedule.slots);
  std::vector<std::pair<int, int>> within;
  for (int range = 1; range < schedule.ranges; ++range) {
    const int cut = Range::cut(schedule, range);
    EXPECT_GE(cut, Range::cut(schedule, range - 1));
    for (int document = 0; document < documents; ++document) {
      const Slots slots = slots_of(schedule, document);
      if (slots.begin < cut && cut < slots.end) within.emplace_back(document, (cut - slots.begin) * kChunk);
    }
  }
  return within;
}

TEST(ChunkSchedule, FixedCutsFallOnceAfterEachSegmentAndNowhereElse) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 200; ++trial) {
    const std::vector<int> lengths = {0, 1, 64, 700, 4095, 4096, 4097, 8192, 13'000, 70'000};
    std::vector<int> boundaries = {trial % 3 * 2500};
    std::vector<std::pair<int, int>> want;
    for (int document = 0; document <= trial % 17; ++document) {
      const int length = lengths[random() % lengths.size()];
      boundaries.push_back(boundaries.back() + length);
      for (int token = kSegmentTokens; token < length; token += kSegmentTokens) want.emplace_back(document, token);
    }
    EXPECT_EQ(fixed_cuts(boundaries, boundaries.back() + kSegmentTokens + 1, trial), want) << trial;
  }
}

}  // namespace
}  // namespace deltarelay::cuda
