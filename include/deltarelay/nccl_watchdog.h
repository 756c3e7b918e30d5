// The timeout of nccl.h. It is no part of the public API.
#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

namespace deltarelay::detail {

/// A thread that aborts a group whose oldest transfer has not ended in time. Nothing else stops NCCL's kernels.
class NcclWatchdog {
 public:
  using Event = std::shared_ptr<CUevent_st>;

  NcclWatchdog(ncclComm_t group, int device, std::chrono::milliseconds timeout)
      : thread_([this, group, device, timeout] { watch(group, device, timeout); }) {}
  NcclWatchdog(const NcclWatchdog&) = delete;
  NcclWatchdog& operator=(const NcclWatchdog&) = delete;

  ~NcclWatchdog() {
    {
      const std::lock_guard lock(mutex_);
      stopped_ = true;
    }
    stop_.notify_one();
    thread_.join();
  }

  /// A group has one watchdog, since it can be aborted only once. A new group may have the address of an aborted one.
  static std::shared_ptr<NcclWatchdog> of(ncclComm_t group, int device, std::chrono::milliseconds timeout) {
    static std::mutex mutex;
    static std::map<ncclComm_t, std::weak_ptr<NcclWatchdog>> all;
    const std::lock_guard lock(mutex);
    std::shared_ptr<NcclWatchdog> watchdog = all[group].lock();
    if (watchdog == nullptr || watchdog->aborted()) {
      all[group] = watchdog = std::make_shared<NcclWatchdog>(group, device, timeout);
    }
    return watchdog;
  }

  [[nodiscard]] bool aborted() const { return aborted_; }

  /// The host is about to start a transfer, which makes it wait if the ranks have yet to connect. False if it
  /// must not.
  [[nodiscard]] bool begin() {
    const std::lock_guard lock(mutex_);
    if (!aborted_) transfers_.emplace_back();
    return !aborted_;
  }

  /// That transfer is over once the event has happened, or now if there is none.
  void end(Event event) {
    const std::lock_guard lock(mutex_);
    transfers_.pop_back();
    if (event != nullptr) transfers_.push_back(std::move(event));
  }

 private:
  void watch(ncclComm_t group, int device, std::chrono::milliseconds timeout) {
    using Clock = std::chrono::steady_clock;
    cudaSetDevice(device);
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // Another thread may be capturing a graph.
    cudaThreadExchangeStreamCaptureMode(&mode);
    std::unique_lock lock(mutex_);
    Clock::time_point progress = Clock::now();
    while (!stop_.wait_for(lock, std::chrono::milliseconds(100), [this] { return stopped_; })) {
      while (!transfers_.empty() && transfers_[0] != nullptr && cudaEventQuery(transfers_[0].get()) == cudaSuccess) {
        transfers_.pop_front();
        progress = Clock::now();
      }
      if (transfers_.empty()) progress = Clock::now();
      if (std::chrono::duration_cast<std::chrono::milliseconds>(Clock::now() - progress) <= timeout) continue;
      aborted_ = true;
      lock.unlock();
      ncclCommAbort(group);
      return;
    }
  }

  std::mutex mutex_;
  std::condition_variable stop_;
  bool stopped_ = false;
  std::atomic<bool> aborted_ = false;
  std::deque<Event> transfers_;  ///< Null for the one that the host is starting.
  std::thread thread_;
};

}  // namespace deltarelay::detail
