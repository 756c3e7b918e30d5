// Two processes on one GPU, of which one dies. examples/cpp/nccl_split.cpp compares the ops with one rank.
#include "deltarelay/nccl.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "deltarelay/context.h"

namespace deltarelay {
namespace {

constexpr int kNoGpu = 77;
using Shared = std::shared_ptr<NcclCommunicator>;

/// NCCL takes several ranks on one GPU if it believes that they are on different hosts.
Shared join(int rank, const std::array<int, 2>& channel) {
  setenv("NCCL_HOSTID", rank == 0 ? "rank0" : "rank1", 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  if (cudaSetDevice(0) != cudaSuccess) _exit(kNoGpu);
  ncclUniqueId address{};
  if (rank == 0) ncclGetUniqueId(&address);
  const ssize_t bytes =
      rank == 0 ? write(channel[1], &address, sizeof address) : read(channel[0], &address, sizeof address);
  EXPECT_EQ(bytes, sizeof address);
  ncclComm_t group = nullptr;
  EXPECT_EQ(ncclCommInitRank(&group, 2, address, rank), ncclSuccess);
  return std::make_shared<NcclCommunicator>(group, NcclOptions{.timeout = std::chrono::seconds(10)});
}

/// Both ranks run `step`. Rank 1 then dies, and rank 0 runs `alone`. This process never starts CUDA, so it may fork.
template <class Step, class Alone>
void after_a_death(Step step, Alone alone) {
  std::array<int, 2> channel{};
  ASSERT_EQ(pipe(channel.data()), 0);
  std::array<pid_t, 2> processes{};
  for (int rank = 0; rank < 2; ++rank) {
    processes[rank] = fork();
    if (processes[rank] != 0) continue;
    alarm(120);
    const Shared communicator = join(rank, channel);
    step(communicator);
    EXPECT_FALSE(communicator->aborted());
    sleep(rank == 0 ? 2 : 1);
    if (rank == 0) alone(communicator);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  std::array<int, 2> statuses{};
  for (int rank = 0; rank < 2; ++rank) waitpid(processes[rank], &statuses[rank], 0);
  if (WEXITSTATUS(statuses[0]) == kNoGpu) GTEST_SKIP() << "needs a GPU";
  EXPECT_EQ(statuses, (std::array{0, 0}));
}

void build_context(const Shared& communicator) {
  std::array<std::int64_t, 2> boundaries{0, 8};
  const Context context(TensorView::contiguous(boundaries.data(), DType::int64, {}, {2}), communicator);
}

void swap_bytes(const Shared& communicator) {
  void* memory = nullptr;
  ASSERT_EQ(cudaMalloc(&memory, 512), cudaSuccess);
  const TensorView bytes = TensorView::contiguous(memory, DType::uint8, {DeviceType::cuda}, {512});
  const int peer = 1 - communicator->rank();
  communicator->exchange(std::array{Message{peer, bytes.slice(0, 0, 256)}},
                         std::array{Message{peer, bytes.slice(0, 256, 512)}}, nullptr);
  EXPECT_EQ(cudaStreamSynchronize(nullptr), cudaSuccess);
}

TEST(Nccl, AHostThatWaitsForADeadRankThrows) {
  after_a_death(build_context, [](const Shared& left) { EXPECT_THROW(build_context(left), RuntimeError); });
}

TEST(Nccl, AStreamThatWaitsForADeadRankGoesOnAndTheNextTransferThrows) {
  after_a_death(swap_bytes, [](const Shared& left) {
    swap_bytes(left);
    EXPECT_TRUE(left->aborted());
    EXPECT_THROW(swap_bytes(left), RuntimeError);
  });
}

}  // namespace
}  // namespace deltarelay
