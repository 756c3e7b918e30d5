// A communicator over NCCL. It is compiled into your program, so it uses your NCCL and your CUDA runtime: link both.
#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <chrono>
#include <cstddef>
#include <memory>
#include <string>

#include "deltarelay/communicator.h"
#include "deltarelay/error.h"
#include "deltarelay/nccl_watchdog.h"

namespace deltarelay {

struct NcclOptions {
  /// How long the oldest transfer may take, with the work before it on its stream. Communicators over one group share
  /// the timeout of the first.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
};

/// Transfers go on the stream of the call, or on a second one where they overlap its kernels. The host waits where a
/// context is built, where `check_calls` is set, and where two ranks first connect.
///
/// After the timeout, a thread of its own calls ncclCommAbort. The streams then go on, with undefined results, and
/// every later transfer throws RuntimeError. So ask `aborted` before you keep a step's results. Keep the communicator
/// until its transfers are over. Replays of a graph have no timeout.
class NcclCommunicator final : public Communicator {
 public:
  /// `group` is a blocking NCCL communicator, which you own and keep alive. Its device must be current during calls.
  explicit NcclCommunicator(ncclComm_t group, NcclOptions options = {}) : group_(group) {
    if (group == nullptr) throw ValueError("NcclCommunicator: group must be given, got a null pointer");
    int device = 0;
    check(ncclCommUserRank(group, &rank_));
    check(ncclCommCount(group, &size_));
    check(ncclCommCuDevice(group, &device));
    watchdog_ = detail::NcclWatchdog::of(group, device, options.timeout);
  }

  /// Whether the timeout has passed. NCCL has then freed the group, so do not destroy it.
  [[nodiscard]] bool aborted() const { return watchdog_->aborted(); }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void all_gather(const TensorView& gathered, const TensorView& contribution, void* stream) override {
    const auto bytes = static_cast<std::size_t>(contribution.elements());
    auto* const queue = static_cast<cudaStream_t>(stream);
    const auto gather = [&](const void* from, void* to) {
      watched(queue, [&] { return ncclAllGather(from, to, bytes, ncclUint8, group_, queue); });
    };
    if (contribution.device.type != DeviceType::cpu) return gather(contribution.data, gathered.data);
    const Staged staged(bytes * size_, queue);
    std::byte* const own = static_cast<std::byte*>(staged.data) + bytes * rank_;
    check(cudaMemcpyAsync(own, contribution.data, bytes, cudaMemcpyHostToDevice, queue));
    gather(own, staged.data);
    check(cudaStreamSynchronize(queue));
    throw_if_aborted();
    check(cudaMemcpyAsync(gathered.data, staged.data, bytes * size_, cudaMemcpyDeviceToHost, queue));
    check(cudaStreamSynchronize(queue));
  }

  void exchange(std::span<const Message> sends, std::span<const Message> receives, void* stream) override {
    for (const std::span<const Message> messages : {sends, receives}) {
      for (const Message& message : messages) {
        if (message.bytes.device.type == DeviceType::cpu)
          throw RuntimeError("NcclCommunicator: tensors must be on a GPU");
      }
    }
    auto* const queue = static_cast<cudaStream_t>(stream);
    watched(queue, [&] {
      ncclResult_t status = ncclGroupStart();
      if (status != ncclSuccess) return status;
      // A group must be ended whatever happens within it.
      for (const auto& [peer, bytes] : sends) {
        if (status == ncclSuccess) status = ncclSend(bytes.data, bytes.elements(), ncclUint8, peer, group_, queue);
      }
      for (const auto& [peer, bytes] : receives) {
        if (status == ncclSuccess) status = ncclRecv(bytes.data, bytes.elements(), ncclUint8, peer, group_, queue);
      }
      const ncclResult_t ended = ncclGroupEnd();
      return status == ncclSuccess ? ended : status;
    });
  }

  Finish start_exchange(std::span<const Message> sends, std::span<const Message> receives, void* stream) override {
    if (side_ == nullptr) create_side_stream();
    auto* const queue = static_cast<cudaStream_t>(stream);
    order(queue, side_.get());
    exchange(sends, receives, side_.get());
    return [this, queue] { order(side_.get(), queue); };
  }

 private:
  using Event = detail::NcclWatchdog::Event;

  static Event make_event() {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    return {event, cudaEventDestroy};
  }

  void throw_if_aborted() const {
    if (aborted()) throw RuntimeError("NcclCommunicator: a transfer has timed out, so the group is aborted");
  }

  /// `enqueue` puts a transfer on the stream, and returns NCCL's status.
  template <class Enqueue>
  void watched(cudaStream_t queue, Enqueue enqueue) {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(queue, &capture));
    const Event event = capture == cudaStreamCaptureStatusNone ? make_event() : nullptr;
    if (!watchdog_->begin()) return throw_if_aborted();
    const ncclResult_t status = enqueue();
    const cudaError_t recorded = event == nullptr ? cudaSuccess : cudaEventRecord(event.get(), queue);
    watchdog_->end(event);
    throw_if_aborted();
    check(status);
    check(recorded);
  }

  /// It has the highest priority, so that a transfer gets its multiprocessors ahead of the kernel beside it.
  void create_side_stream() {
    event_ = make_event();
    int highest = 0;
    check(cudaDeviceGetStreamPriorityRange(nullptr, &highest));
    cudaStream_t side = nullptr;
    check(cudaStreamCreateWithPriority(&side, cudaStreamNonBlocking, highest));
    side_.reset(side, cudaStreamDestroy);
  }

  /// What `later` is given from now on waits for what `earlier` has been given so far.
  void order(cudaStream_t earlier, cudaStream_t later) const {
    check(cudaEventRecord(event_.get(), earlier));
    check(cudaStreamWaitEvent(later, event_.get(), 0));
  }

  /// Device memory for a message that lies on the host.
  struct Staged {
    void* data = nullptr;
    cudaStream_t stream;

    Staged(std::size_t bytes, cudaStream_t queue) : stream(queue) { check(cudaMallocAsync(&data, bytes, stream)); }
    Staged(const Staged&) = delete;
    Staged& operator=(const Staged&) = delete;
    ~Staged() { cudaFreeAsync(data, stream); }
  };

  static void check(ncclResult_t status) {
    if (status != ncclSuccess) throw RuntimeError(std::string("NcclCommunicator: ") + ncclGetErrorString(status));
  }

  static void check(cudaError_t status) {
    if (status != cudaSuccess) throw RuntimeError(std::string("NcclCommunicator: ") + cudaGetErrorString(status));
  }

  ncclComm_t group_;
  std::shared_ptr<CUstream_st> side_;
  Event event_;
  std::shared_ptr<detail::NcclWatchdog> watchdog_;
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace deltarelay
