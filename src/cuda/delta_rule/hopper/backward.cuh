// The backward pass over one range of one head, from its last chunk to its first. One or two warpgroups compute, with
// dS^T in their accumulators; the warps of the last move data.
#pragma once

#include "cuda/delta_rule/hopper/backward_movers.cuh"
#include "cuda/delta_rule/hopper/backward_scan.cuh"
#include "cuda/device/launch.cuh"

namespace deltarelay::cuda::hopper {

template <class Memory>
inline constexpr int kThreads = (Memory::kHalves + 1) * kWarpgroup;
/// KDA's movers have less to hold, and its other warps more.
template <class Memory>
inline constexpr int kMoverRegisters = !Memory::kPerChannel   ? 40
                                       : Memory::kHalves == 1 ? 32
                                                              : 24;

template <class Rule, class Memory>
DELTARELAY_DEVICE void compute(const BackwardContext<Memory>& context) {
  const Boundaries& boundaries = context.arguments.boundaries;
  Memory& memory = context.memory;
  const int first_row = context.role.index() * kBlock;
  pass_empty_documents(context.problem, boundaries, context.range_index(), context.pane(), first_row);
  wait_for_previous_kernel();
  Rule rule(context);
  unsigned turn = 0;
  const auto next_step = [&]() -> const PieceStep& {
    memory.barriers.scalars_ready[turn % 2].wait(turn / 2);
    return memory.steps[turn % 2];
  };
  const auto ends = [&]() -> PieceEnds {
    return {boundaries, context.arguments.preemption, Flow::backward, context.range_index(), context.pane(), first_row};
  };
  const auto release = [&] {
    fence_shared_for_async();
    arrive_as_warp(memory.barriers.gradients_ready[turn++ % 2]);
  };
  while (next_step().chunk.length != 0) {
    typename Memory::State grad_state;
    ends().load(grad_state, memory.steps[turn % 2], turn == 0 && memory.stint.first_turn > 0,
                turn_gains(memory, turn).gradients);
    for (;; next_step()) {
      rule.step(turn, grad_state);
      // Not in `release`: with a second copy, KDA's loops evict each other from the instruction cache.
      if constexpr (kNeedsGains<typename Memory::E>) undo_gains(context, turn);
      if (memory.steps[turn % 2].last) break;
      release();
    }
    const PieceStep last = memory.steps[turn % 2];
    const float gain = turn_gains(memory, turn).gradients;
    release();
    ends().store(grad_state, last, gain);
  }
  Memory::settle();
  memory.stint.leave(context.arguments.preemption);
}

/// A `Rule` has the type of its Memory, and  `step(turn, grad_state)` .
template <class Rule>
__global__ void __launch_bounds__(kThreads<typename Rule::Memory>, backward_blocks(Rule::Memory::kHalves))
    backward_kernel(const __grid_constant__ BackwardArguments arguments) {
  using Memory = typename Rule::Memory;
  const Problem& problem = arguments.problem;
  const BackwardContext<Memory> context{arguments, problem, shared_memory<Memory>(), Role::of_this_warp()};
  if (thread_index() == 0) {
    BackwardStint& stint = context.memory.stint;
    stint = {};
    stint.draw(arguments.preemption, Memory::kParkingWarps);
    context.memory.pane = stint.chain % panes_of(problem);
    context.memory.head = context.pane().head;
    context.memory.range_index = stint.chain / panes_of(problem);
    context.memory.barriers.initialize(Memory::kWarps);
  }

  zero_padding(problem.schedule, arguments.gradients);
  // Not every tile of a state may have been saved.
  if (Memory::kHalves == 2 && (problem.key_dim <= kTile || problem.value_dim % kHeadDim != 0)) {
    DELTARELAY_NO_UNROLL
    for (int i = 0; i < 4; ++i)
      clear_tail<kThreads<Memory>>(context.memory.state[i / 2 % Memory::kHalves][i % Memory::kHalves], 0);
    fence_shared_for_async();
  }
  __syncthreads();
  if (context.memory.stint.chain < 0) return;

  // The loops of all roles nearly fill the instruction cache that several SMs share, and evict each other if they lie
  // far apart. So the movers' preparations stand before a barrier, and `opaque` fixes the order of their loops.
  const Range range(problem.schedule, context.range_index());
  const BackwardCursor cursor(range, context.memory.stint);
  __syncthreads();
  if (context.role.group == Memory::kHalves) {
    shrink_registers<kMoverRegisters<Memory>>();
    if (context.role.warp == 3) {
      move_scalars(context, cursor);
    } else if (opaque(context.role.warp) == 0) {
      load_inputs(context, cursor);
    } else if (opaque(context.role.warp) == 1) {
      store_value_gradients(context, cursor);
    } else {
      store_key_gradients(context, cursor);
    }
  } else {
    grow_registers<Memory::kHalves == 2 ? (504 - kMoverRegisters<Memory>) / 2 : 256 - kMoverRegisters<Memory>>();
    compute<Rule, Memory>(
        {arguments, problem, context.memory, {Memory::kHalves == 2 ? context.role.group : 0, context.role.warp}});
  }
}

template <template <class, int> class Rule>
void launch_backward(const BackwardArguments& arguments, void* stream) {
  const Problem& problem = arguments.problem;
  choose_arriving_lanes(stream);
  // Blocks that start beside the fold land wherever there is room, and gangs then take up to 3% longer.
  const bool follows_fold = problem.schedule.cuts_documents() && arguments.gang == 1;
  const int64_t blocks = int64_t{problem.schedule.ranges} * panes_of(problem) + arguments.preemption.spare_blocks();
  const auto launch_as = [&]<class Instance>(std::type_identity<Instance>) {
    using Memory = typename Instance::Memory;
    launch(backward_kernel<Instance>, {blocks, kThreads<Memory>, sizeof(Memory), follows_fold}, arguments, stream);
  };
  if (is_narrow(problem)) return launch_as(std::type_identity<Rule<Bfloat16, 1>>{});
  if (problem.k.dtype == DType::bfloat16) return launch_as(std::type_identity<Rule<Bfloat16, 2>>{});
  launch_as(std::type_identity<Rule<Float16, 2>>{});
}

}  // namespace deltarelay::cuda::hopper
