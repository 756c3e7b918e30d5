// Ranks as threads of one process. A sender posts a view, and waits until the receiver has copied from it.
#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "core/checker.h"
#include "deltarelay/communicator.h"
#include "launch/backends.h"

namespace deltarelay {
namespace {

struct Posting {
  TensorView bytes;
  void* stream = nullptr;
};

struct Mailboxes {
  int ranks = 0;
  std::chrono::milliseconds timeout{};
  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::pair<int, int>, std::deque<Posting>> queues;  ///< By sender and receiver.
  bool failed = false;                                        ///< From then on the postings may dangle.
};

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(std::shared_ptr<Mailboxes> mailboxes, int rank) : shared_(std::move(mailboxes)), rank_(rank) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return shared_->ranks; }

  void all_gather(const TensorView& gathered, const TensorView& contribution, void* stream) override {
    all_gather_by_exchange(gathered, contribution, stream);
  }

  void exchange(std::span<const Message> sends, std::span<const Message> receives, void* stream) override {
    std::unique_lock lock(shared_->mutex);
    try {
      for (const Message& send : sends) queue(rank_, send.peer).push_back({send.bytes, stream});
      shared_->changed.notify_all();
      for (const Message& receive : receives) {
        std::deque<Posting>& postings = queue(receive.peer, rank_);
        wait(lock, receive.peer, [&] { return !postings.empty(); });
        if (shared_->failed) check_.fail<RuntimeError>("another rank has failed");
        copy(receive, postings.front(), stream);
        postings.pop_front();
        shared_->changed.notify_all();
      }
      for (const Message& send : sends) wait(lock, send.peer, [&] { return queue(rank_, send.peer).empty(); });
    } catch (...) {
      shared_->failed = true;
      shared_->changed.notify_all();
      throw;
    }
  }

 private:
  std::deque<Posting>& queue(int sender, int receiver) {
    for (const int peer : {sender, receiver}) {
      if (peer < 0 || peer >= size()) check_.fail("peer must be in [0, ", size(), "), got ", peer);
    }
    return shared_->queues[{sender, receiver}];
  }

  template <class Condition>
  void wait(std::unique_lock<std::mutex>& lock, int peer, Condition ready) {
    shared_->changed.wait_for(lock, shared_->timeout, [&] { return shared_->failed || ready(); });
    if (ready()) return;
    if (shared_->failed) check_.fail<RuntimeError>("another rank has failed");
    check_.fail<RuntimeError>("rank ", rank_, " waited ", shared_->timeout.count(), " ms for rank ", peer);
  }

  /// On a GPU, the shared stream orders the copy after the sender's earlier work and before its later work.
  void copy(const Message& receive, const Posting& posting, void* stream) const {
    const TensorView& bytes = receive.bytes;
    if (posting.bytes.elements() != bytes.elements() || posting.bytes.device != bytes.device) {
      check_.fail<RuntimeError>("rank ", rank_, " expected ", bytes.elements(), " bytes on ", bytes.device,
                                " from rank ", receive.peer, ", got ", posting.bytes.elements(), " on ",
                                posting.bytes.device);
    }
    if (bytes.device.type == DeviceType::cpu) {
      std::copy_n(static_cast<const std::byte*>(posting.bytes.data), bytes.elements(),
                  static_cast<std::byte*>(bytes.data));
      return;
    }
    if (posting.stream != stream) {
      check_.fail<RuntimeError>("ranks ", rank_, " and ", receive.peer, " must share one stream, got two");
    }
    backend_for(check_, {"message", bytes}).tensor.copy(bytes, posting.bytes, {.stream = stream});
  }

  Checker check_{"thread communicator"};
  std::shared_ptr<Mailboxes> shared_;
  int rank_;
};

}  // namespace

std::vector<std::shared_ptr<Communicator>> make_thread_communicators(int ranks, std::chrono::milliseconds timeout) {
  Checker("make_thread_communicators").ranks(ranks);
  const auto mailboxes = std::make_shared<Mailboxes>();
  mailboxes->ranks = ranks;
  mailboxes->timeout = std::min<std::chrono::milliseconds>(timeout, std::chrono::years(100));  // The clock overflows.
  std::vector<std::shared_ptr<Communicator>> communicators;
  communicators.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    communicators.push_back(std::make_shared<ThreadCommunicator>(mailboxes, rank));
  }
  return communicators;
}

}  // namespace deltarelay
