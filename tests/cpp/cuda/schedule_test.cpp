// Where the kernels cut the slots into ranges.
#include "cuda/delta_rule/schedule.cuh"

#include <gtest/gtest.h>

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

}  // namespace
}  // namespace deltarelay::cuda
