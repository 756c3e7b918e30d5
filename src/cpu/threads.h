#pragma once

#include <cstdint>
#include <functional>

namespace deltarelay::cpu {

/// The threads that a call with this `Execution::threads` may use.
int thread_count(int requested);

/// Runs `work(index, thread)` for each index below `count`, handed out in order, with `thread` below `threads`.
/// Denormals are flushed meanwhile: decayed states are full of them, and many processors take a slow path for each.
/// `work` must not throw, so it allocates nothing: an exception that left an OpenMP region would end the process.
void parallel_for(std::int64_t count, int threads, const std::function<void(std::int64_t, int)>& work);

}  // namespace deltarelay::cpu
