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
  pass_empty_documents(context.problem, boundaries, context.range_index(), context.head(), first_row);
  wait_for_previous_kernel();
  Rule rule(context);
  unsigned turn = 0;
  const auto next_step = [&]() -> const PieceStep& {
    memory.barriers.scalars_ready[turn % 2].wait(turn / 2);
    return memory.steps[turn % 2];
  };
  const auto release = [&] {
    if constexpr (kNeedsGains<typename Memory::E>) undo_gains(context, turn);
    fence_shared_for_async();
    arrive_as_warp(memory.barriers.gradients_ready[turn++ % 2]);
  };
  while (next_step().chunk.length != 0) {
    State grad_state;
    grad_state.load(
        inflow_of(boundaries, memory.steps[turn % 2].piece(), Flow::backward, context.range_index(), context.head())
            .transposed(),
        first_row, 0, turn_gains(memory, turn).gradients);
    for (;; next_step()) {
      rule.step(turn, grad_state);
      if (memory.steps[turn % 2].last) break;
      release();
    }
    const Piece piece = memory.steps[turn % 2].piece();
    const float gain = turn_gains(memory, turn).gradients;
    release();
    grad_state.store(outflow_of(boundaries, piece, Flow::backward, context.head()).transposed(), first_row, 0,
                     inverse_of(gain));
  }
}

/// A `Rule` has the type of its Memory, and  `step(turn, grad_state)` .
template <class Rule>
__global__ void __launch_bounds__(kThreads, 1) backward_kernel(const __grid_constant__ BackwardArguments arguments) {
  using Memory = typename Rule::Memory;
  const Problem& problem = arguments.problem;
  const BackwardContext<Memory> context{arguments, problem, shared_memory<Memory>(), Role::of_this_warp()};
  if (thread_index() == 0) {
    context.memory.head = block_index() % problem.value_heads;
    context.memory.range_index = block_index() / problem.value_heads;
    context.memory.barriers.initialize();
  }

  zero_padding(problem.schedule, arguments.gradients);
  __syncthreads();

  if (context.role.group == 2) {
    shrink_registers<kMoverRegisters>();
    const Range range(problem.schedule, context.range_index());
    const BackwardCursor cursor(range);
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
  launch(problem.k.dtype == DType::bfloat16 ? backward_kernel<Rule<Bfloat16>> : backward_kernel<Rule<Float16>>,
         {int64_t{problem.schedule.ranges} * problem.value_heads, kThreads, sizeof(typename Rule<Bfloat16>::Memory),
          follows_fold},
         arguments, stream);
}

}  // namespace deltarelay::cuda::hopper
