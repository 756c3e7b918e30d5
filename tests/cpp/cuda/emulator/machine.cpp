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
  int arrivals = 0;  ///< At its cluster's barrier.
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

/// A block while it runs. The two of a pair run together.
struct Resident {
  alignas(1024) std::array<std::byte, kSharedBytes> shared{};
  std::vector<Fiber> fibers;
  std::array<Meeting, kMostWarps> warps;
  std::array<Meeting, 16> barriers;
  std::array<Handover, 16> handovers;
};

struct Machine {
  std::array<Resident, 2> residents;
  unsigned together = 1;
  Position position;
  const std::function<void()>* kernel = nullptr;
  void* scheduler = nullptr;
  std::uint64_t events = 0;
  std::string failure;
};

Machine machine;

Resident& resident() { return machine.residents[machine.position.block.x & (machine.together - 1)]; }
Fiber& current() { return resident().fibers[machine.position.thread.x]; }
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
  fiber.arrivals = 0;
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

/// Runs block `first`, and in a grid of pairs the next one too.
void run_blocks(unsigned first, const cuda::Grid& grid) {
  const std::span<Resident> residents = std::span(machine.residents).first(machine.together);
  for (Resident& each : residents) {
    if (std::ssize(each.fibers) < grid.threads) each.fibers.resize(grid.threads);
    for (int thread = 0; thread < grid.threads; ++thread) start(each.fibers[thread]);
    std::ranges::fill(std::span(each.shared).first(grid.shared_bytes), kUnwritten);
    each.warps = {};
    each.barriers = {};
    each.handovers = {};
  }
  const int warps = grid.threads / kLanes;
  const int all_warps = warps * static_cast<int>(machine.together);
  const bool last_warp_first = first / machine.together % 2 == 1;
  for (bool finished = false; !finished;) {
    const std::uint64_t before = machine.events;
    finished = true;
    for (int turn = 0; turn < all_warps; ++turn) {
      const int warp = last_warp_first ? all_warps - 1 - turn : turn;
      machine.position.block.x = first + warp / warps;
      finished = run_warp(warp % warps) && finished;
    }
    if (!finished && machine.events == before) throw std::runtime_error("deadlock in block " + std::to_string(first));
  }
  for (const Resident& each : residents) {
    for (const Handover& handover : each.handovers) {
      if (handover.signals != 0) throw std::runtime_error("a signal was never waited for");
    }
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
std::byte* shared_memory() { return resident().shared.data(); }

std::uint32_t shared_offset(const void* pointer) {
  return (static_cast<const std::byte*>(pointer) - machine.residents[0].shared.data()) % sizeof(Resident);
}

void* at_peer(const void* pointer) {
  if (machine.together != 2) fail("a block has no peer");
  return machine.residents[1 - machine.position.block.x % 2].shared.data() + shared_offset(pointer);
}

void run_grid(const cuda::Grid& grid, const std::function<void()>& kernel) {
  if (grid.shared_bytes > kSharedBytes) throw std::runtime_error("too much shared memory");
  if (grid.threads < kLanes || grid.threads > kMostWarps * kLanes || grid.threads % kLanes != 0) {
    throw std::runtime_error("a block must be 1 to 32 whole warps, got " + std::to_string(grid.threads) + " threads");
  }
  machine.together = grid.cluster == 2 ? 2 : 1;
  if (grid.blocks % machine.together != 0) throw std::runtime_error("a grid of pairs has an odd block");
  machine.kernel = &kernel;
  machine.position.threads.x = grid.threads;
  machine.position.blocks.x = grid.blocks;
  const std::span<Resident> residents = std::span(machine.residents).first(machine.together);
  const auto beyond = [&](Resident& each) { return std::span(each.shared).subspan(grid.shared_bytes); };
  for (Resident& each : residents) std::ranges::fill(beyond(each), kUnwritten);
  for (unsigned block = 0; block < grid.blocks; block += machine.together) run_blocks(block, grid);
  for (Resident& each : residents) {
    if (std::ranges::count(beyond(each), kUnwritten) != std::ssize(beyond(each))) {
      throw std::runtime_error("a kernel wrote past its shared memory");
    }
  }
}

void fail(const char* reason) {
  machine.failure = std::string(reason) + " (block " + std::to_string(machine.position.block.x) + ", thread " +
                    std::to_string(machine.position.thread.x) + ")";
  for (;;) yield();
}

void meet_warp(void* record, void (*combine)(void* const* records)) {
  Meeting& meeting = resident().warps[machine.position.thread.x / kLanes];
  meeting.records[machine.position.thread.x % kLanes] = record;
  meet(meeting, kLanes, [&] { combine(meeting.records.data()); });
}

bool meet_barrier(int barrier, int threads, bool vote) {
  Meeting& meeting = resident().barriers.at(barrier);
  meeting.votes = meeting.votes && vote;
  meet(meeting, threads, [&] { meeting.result = std::exchange(meeting.votes, true); });
  return meeting.result;
}

void arrive_in_pair() {
  ++current().arrivals;
  ++machine.events;
}

void wait_for_pair() {
  if (machine.together != 2) return;
  const int arrivals = current().arrivals;
  for (const Resident& each : machine.residents) {
    for (const Fiber& fiber : std::span(each.fibers).first(machine.position.threads.x)) {
      wait_until([&] { return fiber.finished || fiber.arrivals >= arrivals; });
    }
  }
}

void signal_handover(int barrier) {
  Handover& handover = resident().handovers.at(barrier);
  arrive(handover, handover.signals);
}

void await_handover(int barrier) {
  Handover& handover = resident().handovers.at(barrier);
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
