#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/arena.h"
#include "cpu/threads.h"

namespace deltarelay::cpu {

/// An equal piece of the workspace for each thread.
class ThreadScratch {
 public:
  ThreadScratch(Arena& arena, std::size_t bytes_each, int requested_threads)
      : threads_(thread_count(requested_threads)),
        bytes_each_(bytes_each),
        data_(arena.take<std::byte>(bytes_each * threads_)) {}

  [[nodiscard]] int threads() const { return threads_; }
  [[nodiscard]] Buffer of(int thread) const { return {data_ + thread * bytes_each_, bytes_each_}; }

  /// Calls `kernel(arguments..., task, scratch)` for every task.
  template <class Task, class Kernel, class... Arguments>
  void run(const std::vector<Task>& tasks, Kernel kernel, const Arguments&... arguments) const {
    parallel_for(std::ssize(tasks), threads_,
                 [&](std::int64_t index, int thread) { kernel(arguments..., tasks[index], of(thread)); });
  }

 private:
  int threads_;
  std::size_t bytes_each_;
  std::byte* data_;
};

}  // namespace deltarelay::cpu
