// The emulator refuses what a GPU would refuse, or would get wrong.
#include "machine.h"

#include <gtest/gtest.h>

#include <stdexcept>

namespace deltarelay::emulator {
namespace {

TEST(Machine, TakesOnlyWholeWarps) {
  for (const int threads : {32, 1024}) EXPECT_NO_THROW(run_grid({1, threads, 0}, [] {})) << threads;
  for (const int threads : {0, 48, 1056}) EXPECT_THROW(run_grid({1, threads, 0}, [] {}), std::runtime_error) << threads;
}

TEST(Machine, FindsAWritePastSharedMemory) {
  const auto write_at = [](int index) { run_grid({2, 32, 100}, [=] { shared_memory()[index] = std::byte{0}; }); };
  EXPECT_THROW(write_at(100), std::runtime_error);
  EXPECT_NO_THROW(write_at(99));
}

TEST(Machine, FindsASignalThatNobodyAwaits) {
  const auto hand_over = [] { position().thread.x < 128 ? signal_handover(1) : await_handover(1); };
  EXPECT_THROW(run_grid({1, 128, 0}, hand_over), std::runtime_error);
  EXPECT_NO_THROW(run_grid({2, 256, 0}, hand_over));
}

}  // namespace
}  // namespace deltarelay::emulator
