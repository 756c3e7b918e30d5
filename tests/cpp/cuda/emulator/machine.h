// Runs a CUDA kernel on the host, with a fiber for each thread, so that its logic is tested where there is no GPU.
// Each warp runs as far ahead as its barriers allow, which shows a missing one; a deadlock throws.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "cuda/runtime.h"

namespace deltarelay::emulator {

struct Index {
  unsigned x = 0;
};

struct Position {
  Index thread;
  Index block;
  Index threads;
  Index blocks;
};

const Position& position();
/// Full of NaN when a block starts.
std::byte* shared_memory();
/// From the start of the shared memory that it points into.
std::uint32_t shared_offset(const void* pointer);
/// The same place in the other block of a pair.
void* at_peer(const void* pointer);

/// Throws unless a block is 1 to 32 whole warps, keeps within its shared memory, and completes every handover.
void run_grid(const cuda::Grid& grid, const std::function<void()>& kernel);

/// Ends the kernel with an exception that names the thread.
[[noreturn]] void fail(const char* reason);

/// Every lane brings a record. The last to come calls `combine` on all 32, and then each returns.
void meet_warp(void* record, void (*combine)(void* const* records));
/// Returns whether all voted true.
bool meet_barrier(int barrier, int threads, bool vote);
/// The barrier of a cluster of two blocks, which run together. Those of larger clusters run one after another.
void arrive_in_pair();
void wait_for_pair();
/// A barrier between two warpgroups, of which one only signals and the other waits.
void signal_handover(int barrier);
void await_handover(int barrier);
void wait_until(const std::function<bool()>& ready);

/// Asynchronous work takes effect only when it is waited for, in groups.
enum class Queue : std::uint8_t { copies, stores, products };
void defer(Queue queue, std::function<void()> work);
void commit(Queue queue);
void complete(Queue queue, std::size_t pending_groups);

/// What the emulated device says of itself. Few multiprocessors make short inputs span several ranges.
void set_device(int major, int multiprocessors);

}  // namespace deltarelay::emulator
