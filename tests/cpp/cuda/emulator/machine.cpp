#include "machine.h"

#include <algorithm>
#include <array>
#include <deque>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

// Saves the callee-saved registers and the stack pointer to *from, and resumes the stack `to`. swapcontext would make a
// system call each time.
extern "C" void deltarelay_switch_stack(void** from, void* to);
asm(R"(
.text
.type deltarelay_switch_stack, @function
deltarelay_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace deltarelay::emulator {
namespace {

constexpr int kLanes = 32;
constexpr int kMostWarps = 32;
constexpr int kWarpgroup = 4 * kLanes;
constexpr std::byte kUnwritten{0xFF};
constexpr std::size_t kStackWords = 16384;
constexpr std::size_t kSharedBytes = 232448;

struct WorkQueue {
  std::vector<std::function<void()>> open;
  std::deque<std::vector<std::function<void()>>> groups;
};

struct Fiber {
  std::unique_ptr<void* []> stack { new void*[kStackWords] };
  void* stack_pointer = nullptr;
  bool finished = false;
  std::array<WorkQueue, 3> queues;
};

struct Meeting {
  int arrived = 0;
  int generation = 0;
  bool votes = true;
  bool result = true;
  std::array<void*, kLanes> records{};
};

struct Handover {
  int signals = 0;
  int waiters = 0;
  int generation = 0;
};

struct Machine {
  alignas(1024) std::array<std::byte, kSharedBytes> shared{};
  Position position;
  std::vector<Fiber> fibers;
  std::array<Meeting, kMostWarps> warps;
  std::array<Meeting, 16> barriers;
  std::array<Handover, 16> handovers;
  const std::function<void()>* kernel = nullptr;
  void* scheduler = nullptr;
  std::uint64_t events = 0;
  std::string failure;
};

Machine machine;

Fiber& current() { return machine.fibers[machine.position.thread.x]; }
void yield() { deltarelay_switch_stack(&current().stack_pointer, machine.scheduler); }

void run_thread() {
  (*machine.kernel)();
  const WorkQueue& stores = current().queues[static_cast<int>(Queue::stores)];
  if (!stores.open.empty() || !stores.groups.empty()) fail("a store was never waited for");
  current().finished = true;
  ++machine.events;
  yield();
}

void start(Fiber& fiber) {
  void** top = fiber.stack.get() + kStackWords;
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void*>(&run_thread);
  fiber.stack_pointer = top - 8;
  fiber.finished = false;
  fiber.queues = {};
}

/// Until it stops making progress. Returns whether it has finished.
bool run_warp(int warp) {
  for (;;) {
    const std::uint64_t before = machine.events;
    bool finished = true;
    for (int lane = 0; lane < kLanes; ++lane) {
      machine.position.thread.x = warp * kLanes + lane;
      if (!current().finished) deltarelay_switch_stack(&machine.scheduler, current().stack_pointer);
      if (!machine.failure.empty()) throw std::runtime_error(std::exchange(machine.failure, {}));
      finished = finished && current().finished;
    }
    if (finished || machine.events == before) return finished;
  }
}

void run_block(int threads, bool last_warp_first) {
  for (int thread = 0; thread < threads; ++thread) start(machine.fibers[thread]);
  machine.warps = {};
  machine.barriers = {};
  machine.handovers = {};
  const int warps = threads / kLanes;
  for (bool finished = false; !finished;) {
    const std::uint64_t before = machine.events;
    finished = true;
    for (int warp = 0; warp < warps; ++warp) finished = run_warp(last_warp_first ? warps - 1 - warp : warp) && finished;
    if (!finished && machine.events == before) {
      throw std::runtime_error("deadlock in block " + std::to_string(machine.position.block.x));
    }
  }
  for (const Handover& handover : machine.handovers) {
    if (handover.signals != 0) throw std::runtime_error("a signal was never waited for");
  }
}

void arrive(Handover& handover, int& count) {
  ++machine.events;
  if (++count > kWarpgroup) fail("a warpgroup came to a barrier twice");
  if (handover.signals + handover.waiters == 2 * kWarpgroup) handover = {.generation = handover.generation + 1};
}

template <class Last>
void meet(Meeting& meeting, int threads, Last last) {
  ++machine.events;
  if (++meeting.arrived == threads) {
    last();
    meeting.arrived = 0;
    ++meeting.generation;
    return;
  }
  for (const int generation = meeting.generation; meeting.generation == generation;) yield();
}

}  // namespace

const Position& position() { return machine.position; }
std::byte* shared_memory() { return machine.shared.data(); }

void run_grid(const cuda::Grid& grid, const std::function<void()>& kernel) {
  if (grid.shared_bytes > kSharedBytes) throw std::runtime_error("too much shared memory");
  if (grid.threads < kLanes || grid.threads > kMostWarps * kLanes || grid.threads % kLanes != 0) {
    throw std::runtime_error("a block must be 1 to 32 whole warps, got " + std::to_string(grid.threads) + " threads");
  }
  if (machine.fibers.size() < static_cast<std::size_t>(grid.threads)) machine.fibers.resize(grid.threads);
  machine.kernel = &kernel;
  machine.position.threads.x = grid.threads;
  machine.position.blocks.x = grid.blocks;
  const std::span<std::byte> given = std::span(machine.shared).first(grid.shared_bytes);
  const std::span<std::byte> beyond = std::span(machine.shared).subspan(grid.shared_bytes);
  std::ranges::fill(beyond, kUnwritten);
  for (unsigned block = 0; block < grid.blocks; ++block) {
    machine.position.block.x = block;
    std::ranges::fill(given, kUnwritten);
    run_block(grid.threads, block % 2 == 1);
  }
  if (std::ranges::count(beyond, kUnwritten) != std::ssize(beyond)) {
    throw std::runtime_error("a kernel wrote past its shared memory");
  }
}

void fail(const char* reason) {
  machine.failure = std::string(reason) + " (block " + std::to_string(machine.position.block.x) + ", thread " +
                    std::to_string(machine.position.thread.x) + ")";
  for (;;) yield();
}

void meet_warp(void* record, void (*combine)(void* const* records)) {
  Meeting& meeting = machine.warps[machine.position.thread.x / kLanes];
  meeting.records[machine.position.thread.x % kLanes] = record;
  meet(meeting, kLanes, [&] { combine(meeting.records.data()); });
}

bool meet_barrier(int barrier, int threads, bool vote) {
  Meeting& meeting = machine.barriers.at(barrier);
  meeting.votes = meeting.votes && vote;
  meet(meeting, threads, [&] { meeting.result = std::exchange(meeting.votes, true); });
  return meeting.result;
}

void signal_handover(int barrier) {
  Handover& handover = machine.handovers.at(barrier);
  arrive(handover, handover.signals);
}

void await_handover(int barrier) {
  Handover& handover = machine.handovers.at(barrier);
  const int generation = handover.generation;
  arrive(handover, handover.waiters);
  wait_until([&] { return handover.generation != generation; });
}

void wait_until(const std::function<bool()>& ready) {
  while (!ready()) yield();
  ++machine.events;
}

void defer(Queue queue, std::function<void()> work) {
  current().queues[static_cast<int>(queue)].open.push_back(std::move(work));
}

void commit(Queue queue) {
  WorkQueue& own = current().queues[static_cast<int>(queue)];
  own.groups.push_back(std::exchange(own.open, {}));
}

void complete(Queue queue, std::size_t pending_groups) {
  auto& groups = current().queues[static_cast<int>(queue)].groups;
  for (; groups.size() > pending_groups; groups.pop_front()) {
    for (const auto& work : groups.front()) work();
  }
}

}  // namespace deltarelay::emulator
