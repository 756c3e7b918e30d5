// A scan over one range of one head. Two consumer warpgroups each hold 64 columns of the state, transposed, in float32
// accumulators. One or two more prepare the next chunks, and the last moves data.
#pragma once

#include "cuda/delta_rule/hopper/producer_gdn.cuh"
#include "cuda/delta_rule/hopper/producer_kda.cuh"
#include "cuda/delta_rule/hopper/scan_movers.cuh"
#include "cuda/delta_rule/hopper/scan_scalars.cuh"
#include "cuda/device/launch.cuh"

namespace deltarelay::cuda::hopper {

/// A consumer's view of one turn. Every strip is transposed: [16 state columns, 64 tokens].
template <class Config>
struct Turn : ScanContext<Config> {
  using E = typename Config::E;
  using ScanContext<Config>::memory;
  using ScanContext<Config>::role;

  unsigned number = 0;

  [[nodiscard]] DELTARELAY_DEVICE Stage<E>& stage() const { return memory.stages[number % 2]; }
  [[nodiscard]] DELTARELAY_DEVICE auto& scalars() const { return memory.scalars[number % 2]; }
  [[nodiscard]] DELTARELAY_DEVICE TilePair<E>& rounded_state() const { return memory.states[role.group]; }
  [[nodiscard]] DELTARELAY_DEVICE const auto& ticket() const { return memory.ticket(number); }
  [[nodiscard]] DELTARELAY_DEVICE bool exists() const { return memory.has_turn(number); }
  [[nodiscard]] DELTARELAY_DEVICE int first_row() const { return role.index() * kBlock; }
  DELTARELAY_DEVICE void wait_until_prepared() const { memory.prepared.wait(number); }
  DELTARELAY_DEVICE void wait_for_values() const { memory.values_loaded.wait(number); }
  DELTARELAY_DEVICE void release() const { arrive_as_warp(memory.consumed[number]); }

  /// Where the consumers invert, the first takes the blocks on the diagonal.
  DELTARELAY_DEVICE void begin_inverse() const {
    if (!Config::kConsumersInvert || role.group != 0) return;
    invert_diagonal(role.warp, scalars().scales.beta, memory.scratch_of(number));
    arrive_as_warp(memory.diagonal_inverted[number]);
  }

  /// The second then takes the others, and writes N.
  DELTARELAY_DEVICE void complete_inverse() const {
    if (!Config::kConsumersInvert || role.group != 1) return;
    clear_upper_blocks(stage().inverse, role.warp);
    memory.diagonal_inverted.wait(number);
    write_inverse(*this, number, scalars().scales.beta);
    fence_shared_for_async();
    arrive_as_warp(memory.inverted[number]);
    if (this->saving()) {
      save_triangle(*this, ticket().step.chunk, number, 0);
      commit_stores();
    }
  }

  DELTARELAY_DEVICE void wait_for_inverse() const {
    if constexpr (Config::kConsumersInvert) memory.inverted.wait(number);
  }

  /// S = diag(gamma) S. While any product runs, the assembler would make this wait for it.
  DELTARELAY_DEVICE void decay(State& state) const {
    const float* decay = scalars().decay;
    state.visit([&](Block& block, int column) {
      block = Config::kPerChannel ? block * column_values(decay + column) : block * decay[0];
    });
  }

  /// Starts c = a tiles^T, over 128 columns.
  DELTARELAY_DEVICE static void set_times_transpose(Strip& c, const TilePair<E>& a, const TilePair<E>& tiles) {
    set_product(c, plain(a[0]), transposed(tiles[0]));
    add_product(c, plain(a[1]), transposed(tiles[1]));
  }

  /// Makes `block(b)`, rounded, the left side of the next product: in `operands`, or in a summary in a tile.
  template <class Blocks>
  DELTARELAY_DEVICE decltype(auto) left_side(OperandStrip<E>& operands, Blocks block) const {
    for_each_block([&](int b) {
      operands[b] = round_to<E>(block(b));
      if constexpr (Config::kSummary) store_block(memory.operands[role.group], role.warp, b, operands[b]);
    });
    if constexpr (Config::kSummary) {
      fence_shared_for_async();
      role.sync();
      return plain(memory.operands[role.group]);
    } else {
      pin(operands);
      return (operands);
    }
  }

  /// Block b of the last left side.
  [[nodiscard]] DELTARELAY_DEVICE Block left_block(const OperandStrip<E>& operands, int b) const {
    return widen(Config::kSummary ? memory.operands[role.group].load(role.warp, b) : operands[b]);
  }

  /// Starts c += left tiles.
  template <class Left>
  DELTARELAY_DEVICE static void start_update(State& c, const Left& left, const TilePair<E>& tiles) {
    begin(c.strips[0], c.strips[1]);
    add_product(c.strips[0], left, plain(tiles[0]));
    add_product(c.strips[1], left, plain(tiles[1]));
    commit_products();
  }
};

/// `rows.store`, in whole sectors where the layout allows.
DELTARELAY_DEVICE void store_summary(State& rows, const Matrix& matrix, int first_row, float factor) {
  const bool in_pairs =
      matrix.column_stride == 1 && matrix.row_stride == kHeadDim && reinterpret_cast<uintptr_t>(matrix.data) % 8 == 0;
  if (!in_pairs) return rows.store(matrix, first_row, 0, factor);
  float* first = matrix.data + (first_row + block_row(0)) * kHeadDim + block_column(0);
  rows.visit([&](const Block& block, int column) {
    DELTARELAY_UNROLL
    for (int e = 0; e < 8; e += 2) {
      *reinterpret_cast<float2*>(first + 8 * row_half(e) * kHeadDim + column + 8 * (e / 4)) = {block[e] * factor,
                                                                                               block[e + 1] * factor};
    }
  });
}

/// The consumers of a summary: `Step::run(turn, transition, offset)` takes one chunk, until the piece ends or has
/// faded.
template <class Config, class Step>
struct SummaryConsumer {
  DELTARELAY_DEVICE static void start(const Turn<Config>& turn, State& transition, State& offset) {
    transition.set_identity(turn.first_row(), kHeadDim, kTransitionScale);
    offset = {};
  }

  DELTARELAY_DEVICE static void store(const Turn<Config>& turn, const Piece& piece, Transition size, State& transition,
                                      State& offset) {
    const bool faded = size == Transition::faded;
    const SummaryPlace place =
        summary_place(turn.arguments.summaries, turn.problem, piece, turn.range_index(), turn.head());
    store_summary(offset, place.offset, turn.first_row(), 1 / kTransitionScale);
    // Nobody reads a transition that is marked as faded.
    if (!faded || place.fades == nullptr)
      store_summary(transition, place.transition, turn.first_row(), faded ? 0 : 1 / kTransitionScale);
    if (place.fades != nullptr && turn.role.leads()) {
      place.fades[turn.role.group] = faded ? Fade::whole : size == Transition::half_faded ? Fade::half : Fade::none;
    }
  }

  /// A warp's rows count as small at an eighth of the identity's.
  DELTARELAY_DEVICE static Transition measure(const Summaries& summaries, float squared_norm) {
    if (has_faded(summaries, squared_norm, kHeadDim)) return Transition::faded;
    if (has_half_faded(summaries, squared_norm, kHeadDim)) return Transition::half_faded;
    return squared_norm < kBlock * kTransitionScale * kTransitionScale / 64 ? Transition::small : Transition::large;
  }

  DELTARELAY_DEVICE static void run(Turn<Config> turn) {
    const Summaries& summaries = turn.arguments.summaries;
    State transition;
    State offset;
    if (summaries.whole_documents && summaries.only_document < 0) {
      for_each_empty_document(turn.problem.schedule, turn.range_index(), [&](const Piece& piece) {
        start(turn, transition, offset);
        store(turn, piece, Transition::large, transition, offset);
      });
    }
    for (; turn.exists(); ++turn.number) {
      start(turn, transition, offset);
      for (;; ++turn.number) {
        Step::run(turn, transition, offset);
        const Transition size = measure(summaries, transition.squared_norm());
        if (lane_index() == 0) turn.memory.transitions[turn.number % 4][turn.role.index()] = size;
        if (turn.ticket().step.last || turn.ticket().transition == Transition::faded) break;
        turn.release();
      }
      const Piece piece = turn.ticket().step.piece();
      const Transition size = turn.ticket().transition;
      turn.release();
      store(turn, piece, size, transition, offset);
    }
  }
};

template <class Config, int kRegisters>
DELTARELAY_DEVICE void set_registers() {
  if constexpr (kRegisters > Config::kLaunchRegisters) grow_registers<kRegisters>();
  if constexpr (kRegisters < Config::kLaunchRegisters) shrink_registers<kRegisters>();
}

/// The parts next to the scan's cuts come first, since the others may turn out not to matter.
DELTARELAY_DEVICE int part_of_block(const Summaries& summaries, const ChunkSchedule& schedule, int index) {
  const int ranges = summaries.needed_ranges(schedule);
  return part_at_cut(summaries, needed_range(summaries, index % ranges)) - step_of(summaries.flow) * (index / ranges);
}

template <class Config, class Consumer>
__global__ void __launch_bounds__(Config::kThreads, 1) scan_kernel(const __grid_constant__ ScanArguments arguments) {
  const Problem& problem = arguments.problem;
  const ScanContext<Config> context{arguments, problem, shared_memory<ScanMemory<Config>>(), Role::of_this_warp()};

  if (thread_index() == 0) {
    context.memory.head = block_index() % problem.value_heads;
    const int index = block_index() / problem.value_heads;
    context.memory.range_index = Config::kSummary ? part_of_block(arguments.summaries, problem.schedule, index) : index;
    context.memory.initialize_barriers();
  }
  if (!Config::kSummary) zero_padding(problem.schedule, arguments.output.tensor);
  __syncthreads();
  if (context.role.group == Config::kGroups - 1) {
    set_registers<Config, Config::kMoverRegisters>();
    if (context.role.warp == 3) {
      issue_tickets(context);
    } else if (context.role.warp == 2) {
      move_values(context);
    } else {
      receive_keys(context);
    }
  } else if (context.role.group >= kConsumers) {
    set_registers<Config, Config::kProducerRegisters>();
    if constexpr (Config::kPerChannel) {
      produce_channel_decay(context);
    } else {
      produce_head_decay(context);
    }
    if constexpr (!Config::kSummary) wait_for_store_reads();
  } else {
    set_registers<Config, Config::kConsumerRegisters>();
    Consumer::run({context});
  }
}

template <ScanKind kKind, template <class> class Consumer>
void launch_scan(const ScanArguments& arguments, void* stream) {
  const Problem& problem = arguments.problem;
  choose_arriving_lanes(stream);
  with_variant(problem, [&]<class E, class PerChannel>(E, PerChannel) {
    using Config = ScanConfig<E, PerChannel::value, kKind>;
    static_assert(sizeof(ScanMemory<Config>) <= kSharedBytes);
    const Summaries& summaries = arguments.summaries;
    const int64_t ranges =
        Config::kSummary ? summaries.needed_ranges(problem.schedule) * summaries.parts : problem.schedule.ranges;
    const bool follows_fold = !Config::kSummary && problem.schedule.cuts_documents();
    launch(scan_kernel<Config, Consumer<Config>>,
           {ranges * problem.value_heads, Config::kThreads, sizeof(ScanMemory<Config>), follows_fold}, arguments,
           stream);
  });
}

}  // namespace deltarelay::cuda::hopper
