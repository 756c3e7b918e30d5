// Runs under ThreadSanitizer. Each rank reuses its memory as soon as a transfer returns, so a late copy is a data race.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <future>
#include <vector>

#include "deltarelay/communicator.h"
#include "deltarelay/error.h"

namespace deltarelay {
namespace {

using Bytes = std::vector<std::uint8_t>;

constexpr int kRanks = 5;
constexpr int kRounds = 100;
constexpr int kBytes = 96;

TensorView view_of(Bytes& bytes) { return TensorView::contiguous(bytes.data(), DType::uint8, {}, {std::ssize(bytes)}); }
Bytes message_of(int rank, int round) { return Bytes(kBytes, static_cast<std::uint8_t>(round * kRanks + rank)); }

template <class Work>
void on_ranks(const Work& work, std::chrono::milliseconds timeout = std::chrono::minutes(1)) {
  std::vector<std::future<void>> ranks;
  for (const auto& communicator : make_thread_communicators(kRanks, timeout)) {
    ranks.push_back(std::async(std::launch::async, [&work, communicator] { work(*communicator); }));
  }
  for (std::future<void>& rank : ranks) rank.get();
}

TEST(ThreadCommunicator, GathersInRankOrder) {
  on_ranks([](Communicator& communicator) {
    Bytes gathered(std::size_t{kRanks} * kBytes);
    for (int round = 0; round < kRounds; ++round) {
      Bytes own = message_of(communicator.rank(), round);
      communicator.all_gather(view_of(gathered), view_of(own), nullptr);
      for (int rank = 0; rank < kRanks; ++rank) {
        EXPECT_TRUE(std::ranges::equal(std::span(gathered).subspan(rank * kBytes, kBytes), message_of(rank, round)));
      }
    }
  });
}

TEST(ThreadCommunicator, MessagesBetweenTwoRanksMatchInOrder) {
  on_ranks([](Communicator& communicator) {
    const int rank = communicator.rank();
    std::array<Bytes, 2> sent;
    std::array received{Bytes(kBytes), Bytes(kBytes)};
    for (int round = 0; round < kRounds; ++round) {
      const int to = (rank + round) % kRanks;
      const int from = (rank + kRanks - round % kRanks) % kRanks;
      sent = {message_of(rank, round), message_of(rank, round + 1)};
      const std::array sends{Message{to, view_of(sent[0])}, Message{to, view_of(sent[1])}};
      const std::array receives{Message{from, view_of(received[0])}, Message{from, view_of(received[1])}};
      communicator.start_exchange(sends, receives, nullptr)();
      EXPECT_EQ(received, (std::array{message_of(from, round), message_of(from, round + 1)}));
    }
  });
}

TEST(ThreadCommunicator, AChainNeedsNoLockStep) {
  on_ranks([](Communicator& communicator) {
    const int rank = communicator.rank();
    Bytes relayed;
    for (int round = 0; round < kRounds; ++round) {
      relayed = message_of(rank, round);
      if (rank > 0) communicator.exchange({}, std::array{Message{rank - 1, view_of(relayed)}}, nullptr);
      if (rank + 1 < kRanks) communicator.exchange(std::array{Message{rank + 1, view_of(relayed)}}, {}, nullptr);
      EXPECT_EQ(relayed, message_of(0, round));
    }
  });
}

TEST(ThreadCommunicator, AWrongSizeFailsEveryRank) {
  for (int round = 0; round < kRounds; ++round) {
    on_ranks([round](Communicator& communicator) {
      Bytes own(communicator.rank() == round % kRanks ? 1 : kBytes);
      Bytes gathered(kRanks * own.size());
      EXPECT_THROW(communicator.all_gather(view_of(gathered), view_of(own), nullptr), RuntimeError);
    });
  }
}

TEST(ThreadCommunicator, ARankThatNeverComesFailsTheOthers) {
  on_ranks(
      [](Communicator& communicator) {
        if (communicator.rank() == 0) return;
        Bytes own(kBytes);
        Bytes gathered(kRanks * own.size());
        EXPECT_THROW(communicator.all_gather(view_of(gathered), view_of(own), nullptr), RuntimeError);
      },
      std::chrono::milliseconds(20));
}

}  // namespace
}  // namespace deltarelay
