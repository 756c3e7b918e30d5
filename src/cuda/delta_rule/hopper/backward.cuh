// The backward pass over one range of one head, from its last chunk to its first. Two warpgroups compute, with dS^T in
// their accumulators; the warps of the third move data.
#pragma once

#include "cuda/delta_rule/hopper/backward_movers.cuh"
#include "cuda/delta_rule/hopper/backward_scan.cuh"
#include "cuda/device/launch.cuh"

namespace deltarelay::cuda::hopper {

inline constexpr int kThreads = 3 * kWarpgroup;
inline constexpr int kMoverRegisters = 40;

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
    if constexpr (kNeedsGains<typename Memory::E>) undo_gains(context, turn);
    fence_shared_for_async();
    arrive_as_warp(memory.barriers.gradients_ready[turn++ % 2]);
  };
  while (next_step().chunk.length != 0) {
    State grad_state;
    ends().load(grad_state, memory.steps[turn % 2], turn == 0 && memory.stint.first_turn > 0,
                turn_gains(memory, turn).gradients);
    for (;; next_step()) {
      rule.step(turn, grad_state);
      if (memory.steps[turn % 2].last) break;
      release();
    }
    const PieceStep last = memory.steps[turn % 2];
    const float gain = turn_gains(memory, turn).gradients;
    release();
    ends().store(grad_state, last, gain);
  }
  BackwardStint::settle();
  memory.stint.leave(context.arguments.preemption);
}

/// A `Rule` has the type of its Memory, and  `step(turn, grad_state)` .
template <class Rule>
__global__ void __launch_bounds__(kThreads, 1) backward_kernel(const __grid_constant__ BackwardArguments arguments) {
  using Memory = typename Rule::Memory;
  const Problem& problem = arguments.problem;
  const BackwardContext<Memory> context{arguments, problem, shared_memory<Memory>(), Role::of_this_warp()};
  if (thread_index() == 0) {
    BackwardStint& stint = context.memory.stint;
    stint = {};
    stint.draw(arguments.preemption, BackwardStint::kParkingWarps);
    context.memory.pane = stint.chain % panes_of(problem);
    context.memory.head = context.pane().head;
    context.memory.range_index = stint.chain / panes_of(problem);
    context.memory.barriers.initialize();
  }

  zero_padding(problem.schedule, arguments.gradients);
  if (problem.key_dim <= kTile || problem.value_dim % kHeadDim != 0) {  // Not every tile of a state was saved.
    DELTARELAY_NO_UNROLL
    for (int i = 0; i < 4; ++i) clear_tail<kThreads>(context.memory.state[i / 2][i % 2], 0);
    fence_shared_for_async();
  }
  __syncthreads();
  if (context.memory.stint.chain < 0) return;

  if (context.role.group == 2) {
    shrink_registers<kMoverRegisters>();
    const Range range(problem.schedule, context.range_index());
    const BackwardCursor cursor(range, context.memory.stint);
    if (context.role.warp == 0) {
      load_inputs(context, cursor);
    } else if (context.role.warp == 1) {
      store_value_gradients(context, cursor);
    } else if (context.role.warp == 2) {
      store_key_gradients(context, cursor);
    } else {
      move_scalars(context, cursor);
    }
  } else {
    grow_registers<(504 - kMoverRegisters) / 2>();
    compute<Rule>(context);
  }
}

template <template <class> class Rule>
void launch_backward(const BackwardArguments& arguments, void* stream) {
  const Problem& problem = arguments.problem;
  choose_arriving_lanes(stream);
  const bool follows_fold = problem.schedule.cuts_documents();
  const int64_t blocks = int64_t{problem.schedule.ranges} * panes_of(problem) + arguments.preemption.spare_blocks();
  launch(problem.k.dtype == DType::bfloat16 ? backward_kernel<Rule<Bfloat16>> : backward_kernel<Rule<Float16>>,
         {blocks, kThreads, sizeof(typename Rule<Bfloat16>::Memory), follows_fold}, arguments, stream);
}

}  // namespace deltarelay::cuda::hopper
