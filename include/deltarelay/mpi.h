// A communicator over MPI. It is compiled into your program, since each MPI has its own binary interface: link your
// MPI.
#pragma once

#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "deltarelay/communicator.h"
#include "deltarelay/error.h"

namespace deltarelay {

struct MpiOptions {
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
  /// Waits for a stream. GPU tensors need this, and an MPI that takes device pointers.
  std::function<void(void* stream)> synchronize;
};

/// Building one is a collective. After a RuntimeError, transfers may still be pending: end the job with MPI_Abort.
class MpiCommunicator final : public Communicator {
 public:
  /// Works on a duplicate of `group`, so its messages never meet yours.
  explicit MpiCommunicator(MPI_Comm group, MpiOptions options = {}) : options_(std::move(options)) {
    int initialized = 0;
    MPI_Initialized(&initialized);
    if (initialized == 0) throw ValueError("MpiCommunicator: MPI_Init must come first, got no such call");
    if (group == MPI_COMM_NULL) throw ValueError("MpiCommunicator: group must hold this rank, got MPI_COMM_NULL");
    check(MPI_Comm_dup(group, &group_));
    check(MPI_Comm_set_errhandler(group_, MPI_ERRORS_RETURN));
    check(MPI_Comm_rank(group_, &rank_));
    check(MPI_Comm_size(group_, &size_));
  }

  MpiCommunicator(const MpiCommunicator&) = delete;
  MpiCommunicator& operator=(const MpiCommunicator&) = delete;

  ~MpiCommunicator() override {
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized == 0) MPI_Comm_free(&group_);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void all_gather(const TensorView& gathered, const TensorView& contribution, void* stream) override {
    const std::int64_t bytes = contribution.elements();
    // Not every MPI's nonblocking collectives take device memory.
    if (bytes * size_ > kLargestMessage || contribution.device.type != DeviceType::cpu) {
      return all_gather_by_exchange(gathered, contribution, stream);
    }
    std::vector<MPI_Request> requests(1);
    check(MPI_Iallgather(contribution.data, static_cast<int>(bytes), MPI_BYTE, gathered.data, static_cast<int>(bytes),
                         MPI_BYTE, group_, requests.data()));
    wait(requests);
  }

  void exchange(std::span<const Message> sends, std::span<const Message> receives, void* stream) override {
    start_exchange(sends, receives, stream)();
  }

  /// How far the transfers get in the background depends on the MPI.
  Finish start_exchange(std::span<const Message> sends, std::span<const Message> receives, void* stream) override {
    const auto on_gpu = [](const Message& message) { return message.bytes.device.type != DeviceType::cpu; };
    if (std::ranges::any_of(sends, on_gpu) || std::ranges::any_of(receives, on_gpu)) {
      if (!options_.synchronize) throw RuntimeError("MpiCommunicator: GPU tensors need MpiOptions::synchronize");
      options_.synchronize(stream);
    }
    std::vector<MPI_Request> requests;
    post(receives, MPI_Irecv, requests);
    post(sends, MPI_Isend, requests);
    return [this, requests = std::move(requests)]() mutable { wait(requests); };
  }

 private:
  static constexpr std::int64_t kLargestMessage = std::int64_t{1} << 30;  // MPI counts in int.

  static void check(int status) {
    if (status == MPI_SUCCESS) return;
    std::string text(MPI_MAX_ERROR_STRING, '\0');
    int length = 0;
    MPI_Error_string(status, text.data(), &length);
    throw RuntimeError("MpiCommunicator: " + text.substr(0, length));
  }

  template <class Start>
  void post(std::span<const Message> messages, Start start, std::vector<MPI_Request>& requests) const {
    for (const auto& [peer, bytes] : messages) {
      for (std::int64_t offset = 0; offset < bytes.elements(); offset += kLargestMessage) {
        const auto count = static_cast<int>(std::min(kLargestMessage, bytes.elements() - offset));
        check(start(static_cast<std::byte*>(bytes.data) + offset, count, MPI_BYTE, peer, 0, group_,
                    &requests.emplace_back()));
      }
    }
  }

  void wait(std::vector<MPI_Request>& requests) const {
    const auto start = std::chrono::steady_clock::now();
    for (;; std::this_thread::yield()) {
      int done = 0;
      check(MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE));
      if (done != 0) return;
      const auto waited =
          std::chrono::duration_cast<std::chrono::milliseconds>(std::chrono::steady_clock::now() - start);
      if (waited > options_.timeout) {
        throw RuntimeError("MpiCommunicator: rank " + std::to_string(rank_) + " waited " +
                           std::to_string(options_.timeout.count()) + " ms for another rank");
      }
    }
  }

  MpiOptions options_;
  MPI_Comm group_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace deltarelay
