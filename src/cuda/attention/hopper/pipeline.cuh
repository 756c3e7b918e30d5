// The frame of every Hopper attention kernel. A persistent block has two warpgroups that compute, with 64 rows each,
// and one thread that draws items from the schedule and has the copy engine load them.
//
// A `Config` extends `Sizes` with: `kSide`; `kColumns`, the tokens of a streamed block; `kFirstStages` and
// `kSecondStages`, the buffers of the two streamed tensors; `kOwnsSecond`, whether the second tensor of its own side is
// read; `kGivesAll`, for the backward of one pass; and `kTakesTurns`.
#pragma once

#include "cuda/attention/hopper/panels.cuh"
#include "cuda/attention/mask.cuh"
#include "cuda/attention/results.cuh"
#include "cuda/device/arrivals.cuh"
#include "cuda/device/launch.cuh"

namespace deltarelay::cuda::attention::hopper {

inline constexpr int kComputeWarps = 8;
inline constexpr int kThreads = 3 * kWarpgroup;

struct Arguments {
  TensorMap own[2];
  TensorMap streamed[2];
  PassArguments pass;
};

/// The barriers of a ring of buffers, which the loader fills and all computing warps read. Uses are numbered from 0.
template <unsigned kStages>
class Pipe {
 public:
  DELTARELAY_DEVICE static unsigned stage(unsigned use) { return use % kStages; }

  DELTARELAY_DEVICE void initialize() {
    for (unsigned each = 0; each < kStages; ++each) {
      full_[each].initialize(1);
      empty_[each].initialize(arrivals_of(kComputeWarps));
    }
  }

  /// Waits until the buffer is free, and returns the barrier at which to announce its contents.
  DELTARELAY_DEVICE PhaseBarrier& acquire(unsigned use) {
    empty_[stage(use)].wait(static_cast<int>(use / kStages) - 1);
    return full_[stage(use)];
  }

  DELTARELAY_DEVICE void wait(unsigned use) { full_[stage(use)].wait(static_cast<int>(use / kStages)); }

  DELTARELAY_DEVICE void release(unsigned use) { arrive_as_warp(empty_[stage(use)]); }

 private:
  PhaseBarrier full_[kStages];
  PhaseBarrier empty_[kStages];
};

/// One item. It stays in shared memory, and is read there when needed, which spares registers.
struct Ticket {
  WorkTile tile;  ///< Without rows after the last item.
  int slot;
  int head;
  Interval blocks;
};

/// What the backward of one pass needs more.
template <class E>
struct Exchange {
  Panel<E, kTileRows, kConstantRows> grad_scores[2];  ///< dS^T, by the parity of the step.
  Share outgoing[kComputeWarps];
};

template <class Config>
struct Memory {
  using E = typename Config::E;
  static constexpr int kTickets = 2;

  Panel<E, Config::kColumns, Config::kFirst> first[Config::kFirstStages];
  Panel<E, Config::kColumns, Config::kSecond> second[Config::kSecondStages];
  Panel<E, kTileRows, Config::kFirst> own_first;
  std::conditional_t<Config::kOwnsSecond, Panel<E, kTileRows, Config::kSecond>, uint4> own_second;
  std::conditional_t<Config::kGivesAll, Exchange<E>, uint4> exchange;
  RowConstants constants[Config::kFirstStages];  ///< Of the streamed queries, with `first`.
  Ticket tickets[kTickets];

  Pipe<Config::kFirstStages> first_pipe;
  Pipe<Config::kSecondStages> second_pipe;
  Pipe<1> own_pipe;
  Pipe<kTickets> ticket_pipe;
  PhaseBarrier exchanged;  ///< All warps have written a step's dS^T.
};

/// How far a role has come. All roles count alike.
struct Progress {
  unsigned tickets = 0;
  unsigned own = 0;    ///< Items that had any step.
  unsigned steps = 0;  ///< Streamed blocks. An item takes them from its last, for one query head after another.
};

template <class Config>
DELTARELAY_DEVICE int members_of(const PassArguments& pass) {
  return Config::kSide == Side::keys && !Config::kGivesAll ? pass.group : 1;
}

template <class Config>
DELTARELAY_DEVICE void load_item(const Arguments& arguments, Memory<Config>& memory, const Ticket& ticket,
                                 Progress& progress) {
  constexpr bool kOfKeys = Config::kSide == Side::keys;
  const PassArguments& pass = arguments.pass;
  const WorkTile& tile = ticket.tile;
  const int members = members_of<Config>(pass);
  const int first_head = kOfKeys ? ticket.head * members : ticket.head / pass.group;
  const int own_head = Config::kGivesAll ? ticket.head / pass.group : ticket.head;
  bool has_own = false;
  for (int head = first_head; head < first_head + members; ++head) {
    DELTARELAY_NO_UNROLL
    for (int block = ticket.blocks.end - 1; block >= ticket.blocks.begin; --block, ++progress.steps) {
      const int column = tile.first_column(block, Config::kColumns);
      const unsigned stage = memory.first_pipe.stage(progress.steps);
      PhaseBarrier& first = memory.first_pipe.acquire(progress.steps);
      first.arrive_expecting(sizeof memory.first[0] + (kOfKeys ? sizeof(RowConstants) : 0));
      memory.first[stage].load(arguments.streamed[0], tile.band.column_begin, column, head, first);
      if constexpr (kOfKeys) {
        load_bytes_async(&memory.constants[stage], &pass.constants_of(tile.query_slot + block, head),
                         sizeof(RowConstants), first);
      }
      // The item before holds on to its own rows until nearly its end, so these come second.
      if (!has_own) {
        has_own = true;
        PhaseBarrier& own = memory.own_pipe.acquire(progress.own++);
        own.arrive_expecting(sizeof memory.own_first + (Config::kOwnsSecond ? sizeof memory.own_second : 0));
        memory.own_first.load(arguments.own[0], tile.band.row_begin, tile.first_row, own_head, own);
        if constexpr (Config::kOwnsSecond) {
          memory.own_second.load(arguments.own[1], tile.band.row_begin, tile.first_row, own_head, own);
        }
      }
      PhaseBarrier& second = memory.second_pipe.acquire(progress.steps);
      second.arrive_expecting(sizeof memory.second[0]);
      memory.second[memory.second_pipe.stage(progress.steps)].load(arguments.streamed[1], tile.band.column_begin,
                                                                   column, head, second);
    }
  }
}

/// Draws each item as late as it can, so that the blocks end together.
template <class Config>
DELTARELAY_DEVICE void load_items(const Arguments& arguments, Memory<Config>& memory) {
  const TileOrder& schedule = arguments.pass.schedule;
  Progress progress;
  for (int index = block_index();; index = static_cast<int>(gridDim.x) + draw_number(schedule.counter)) {
    PhaseBarrier& issued = memory.ticket_pipe.acquire(progress.tickets);
    Ticket& ticket = memory.tickets[memory.ticket_pipe.stage(progress.tickets)];
    if (index >= schedule.items()) {
      ticket.tile.band.rows = 0;
      return issued.arrive();
    }
    const TileOrder::Item item = schedule.item(index);
    ticket.slot = item.slot;
    ticket.head = item.head;
    ticket.tile = schedule.tiles[item.slot];
    ticket.blocks = ticket.tile.blocks(kTileRows, Config::kColumns);
    if (ticket.tile.band.rows == 0 || (arguments.pass.accumulate && ticket.blocks.empty())) continue;
    issued.arrive();
    ++progress.tickets;
    load_item(arguments, memory, ticket, progress);
  }
}

/// The same in every lane, and known by the compiler to be.
DELTARELAY_DEVICE int uniform(int x) { return __shfl_sync(kAllLanes, x, 0); }

/// What a computing warp knows.
template <class Config>
struct Worker {
  const PassArguments& pass;
  Memory<Config>& memory;
  const int warp;
  Progress progress;

  [[nodiscard]] DELTARELAY_DEVICE const Ticket& ticket() const {
    return memory.tickets[memory.ticket_pipe.stage(progress.tickets)];
  }
  /// The warp's first.
  [[nodiscard]] DELTARELAY_DEVICE int row() const { return ticket().tile.first_row + warp * kBlock; }

  [[nodiscard]] DELTARELAY_DEVICE Interval blocks() const {
    return {uniform(ticket().blocks.begin), uniform(ticket().blocks.end)};
  }
  /// The blocks that need no mask.
  [[nodiscard]] DELTARELAY_DEVICE Interval open() const {
    const Interval found = open_blocks(ticket().tile.band, row(), kBlock, Config::kColumns);
    return {uniform(found.begin), uniform(found.end)};
  }

  DELTARELAY_DEVICE void hide(Block (&pairs)[Config::kColumns / kBlock], int block, Interval open, float hidden) const {
    if (block >= open.begin && block < open.end) return;
    hide_outside(pairs, ticket().tile.band, row(), ticket().tile.first_column(block, Config::kColumns), hidden);
  }

  template <int kBlocks>
  DELTARELAY_DEVICE void store(int which, const Block (&result)[kBlocks], const RowValues& factors) const {
    store_result<typename Config::E>(pass, which, ticket().tile.band, row(), ticket().head, 0, result, factors);
  }

  [[nodiscard]] DELTARELAY_DEVICE const auto& first(unsigned step) const {
    return memory.first[memory.first_pipe.stage(step)];
  }
  [[nodiscard]] DELTARELAY_DEVICE const auto& second(unsigned step) const {
    return memory.second[memory.second_pipe.stage(step)];
  }

  // The two warpgroups take turns at starting products, so that one computes weights while the other's products run.
  DELTARELAY_DEVICE void take_turn() const {
    if constexpr (Config::kTakesTurns) await_warpgroup(1 + warp / 4);
  }
  DELTARELAY_DEVICE void pass_turn() const {
    if constexpr (Config::kTakesTurns) signal_warpgroup(2 - warp / 4);
  }
};

/// `Config::compute(worker)` does one item.
template <class Config>
__global__ void __launch_bounds__(kThreads, 1) attention_kernel(const __grid_constant__ Arguments arguments) {
  constexpr int kComputeRegisters = Config::kGivesAll ? 240 : 232;
  constexpr int kLoaderRegisters = 3 * 168 - 2 * kComputeRegisters;
  auto& memory = shared_memory<Memory<Config>>();
  if (thread_index() == 0) {
    memory.first_pipe.initialize();
    memory.second_pipe.initialize();
    memory.own_pipe.initialize();
    memory.ticket_pipe.initialize();
    memory.exchanged.initialize(arrivals_of(kComputeWarps));
    fence_shared_for_async();
  }
  __syncthreads();
  const int warp = warp_index();
  if (warp >= kComputeWarps) {
    shrink_registers<kLoaderRegisters>();
    if (warp == kComputeWarps && lane_index() == 0) load_items(arguments, memory);
  } else {
    grow_registers<kComputeRegisters>();
    Worker<Config> worker{arguments.pass, memory, warp};
    if (warp >= 4) worker.pass_turn();
    for (;; memory.ticket_pipe.release(worker.progress.tickets++)) {
      memory.ticket_pipe.wait(worker.progress.tickets);
      if (uniform(worker.ticket().tile.band.rows) == 0) break;
      Config::compute(worker);
    }
    if (warp < 4) worker.take_turn();
    if constexpr (Config::kGivesAll) wait_for_stores();
  }
}

template <class Config>
void launch_config(const PassArguments& pass, int multiprocessors, void* stream) {
  const Arguments arguments{
      {map_of(pass.own[0]), map_of(pass.own[1])}, {map_of(pass.streamed[0]), map_of(pass.streamed[1])}, pass};
  choose_arriving_lanes(stream);
  launch(attention_kernel<Config>, {std::min(pass.schedule.items(), multiprocessors), kThreads, sizeof(Memory<Config>)},
         arguments, stream);
}

template <class Element, int kFirstWidth, int kSecondWidth>
struct Sizes {
  using E = Element;
  static constexpr int kFirst = kFirstWidth;
  static constexpr int kSecond = kSecondWidth;
};

template <class Function>
void with_half_type(const PassArguments& pass, Function function) {
  pass.own[0].dtype == DType::bfloat16 ? function(Bfloat16{}) : function(Float16{});
}

/// Calls `function` with the smallest `Sizes` that hold the head sizes.
template <class Function>
void with_sizes(const PassArguments& pass, Function function) {
  with_half_type(pass, [&]<class E>(E) {
    const int first = pass.streamed[0].width;
    const int second = pass.streamed[1].width;
    if (first <= 64 && second <= 64) return function(Sizes<E, 64, 64>{});
    if (first <= 128 && second <= 128) return function(Sizes<E, 128, 128>{});
    if (first <= 192 && second <= 128) return function(Sizes<E, 192, 128>{});
    function(Sizes<E, 256, 256>{});
  });
}

}  // namespace deltarelay::cuda::attention::hopper
