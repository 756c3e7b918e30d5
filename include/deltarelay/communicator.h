#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "deltarelay/export.h"
#include "deltarelay/tensor.h"

namespace deltarelay {

struct Message {
  int peer = 0;
  TensorView bytes;
};

/// One rank's end of a transport. Every view that it is given is contiguous, one-dimensional uint8. On a GPU a transfer
/// is ordered with the work on `stream` and may return early; on the host it is complete on return.
class DELTARELAY_API Communicator {
 public:
  virtual ~Communicator() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// Fills `gathered` with every rank's contribution, in rank order. The two do not overlap. Building a context calls
  /// this on host memory, and so does `check_calls`.
  virtual void all_gather(const TensorView& gathered, const TensorView& contribution, void* stream) = 0;

  /// Runs all of the transfers at once. Messages between two ranks match in order.
  virtual void exchange(std::span<const Message> sends, std::span<const Message> receives, void* stream) = 0;

  /// Completes transfers as `exchange` does before it returns: on a GPU, later work on the stream comes after them.
  using Finish = std::function<void()>;

  /// `exchange` in two halves, between which the rank computes on other memory. It calls the result once, before its
  /// next transfer. Override this where the transport can work in the background.
  [[nodiscard]] virtual Finish start_exchange(std::span<const Message> sends, std::span<const Message> receives,
                                              void* stream) {
    exchange(sends, receives, stream);
    return [] {};
  }

 protected:
  /// `all_gather` as a message to and from every rank, this one included.
  void all_gather_by_exchange(const TensorView& gathered, const TensorView& contribution, void* stream);
};

/// One communicator for each of `ranks` threads of this process. On a GPU the ranks must share a device and a stream.
/// When a rank has waited for `timeout`, every rank throws RuntimeError.
DELTARELAY_API std::vector<std::shared_ptr<Communicator>> make_thread_communicators(
    int ranks, std::chrono::milliseconds timeout = std::chrono::minutes(10));

}  // namespace deltarelay
