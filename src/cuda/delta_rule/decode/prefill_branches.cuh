// The states that branch off a prefill's scan: a checkpoint within a chunk, from the state at that chunk's start, and
// the openings, which are copies. A group of blocks has one for each strip of each head.
#pragma once

#include "cuda/delta_rule/decode/prefill_planner.cuh"
#include "cuda/delta_rule/decode/step.cuh"

namespace deltarelay::cuda::prefill {

struct BranchArguments {
  decode::Strips grid;
  int openings;  ///< So many groups take one each. The others take the checkpoints in turn.
  int groups;
  int count;        ///< N
  int row_tokens;   ///< T
  bool after_scan;  ///< Otherwise it takes the checkpoints that start from a first state.
  const int* opened;
  decode::States tensors[static_cast<int>(Held::cuts)];
  TokenTensor dt_bias;
  Problem problem;
  PoolPlan plan;

  [[nodiscard]] constexpr const decode::States& operator[](Held tensor) const {
    return tensors[static_cast<int>(tensor)];
  }
};

template <class T>
DELTARELAY_DEVICE void run_branch(const BranchArguments& arguments, const decode::Place<T>& place, StateRow source,
                                  StateRow destination, int begin, int tokens) {
  const decode::States &from = arguments[source.tensor], &to = arguments[destination.tensor];
  const Request request{.row = tokens == 0 ? 0 : begin / arguments.row_tokens,
                        .begin = tokens == 0 ? 0 : begin % arguments.row_tokens};
  decode::StateTile<T> state = place.tile();
  state.request(from, from.head(source.row, place.head));
  state.widen(from.dtype);
  DELTARELAY_NO_UNROLL
  for (int first = 0; first < tokens; first += decode::kBatchTokens) {
    const int count = min(tokens - first, decode::kBatchTokens);
    share_batch(arguments.problem, arguments.dt_bias, place, request, count, first + lane_index(),
                [](int) -> char* { return nullptr; });
    DELTARELAY_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      const auto& rows = shared_memory<decode::StepMemory<T>>().tokens[i];
      state.advance(rows.k, rows.shrinkage, rows.v + place.warp_value(), rows.beta);
    }
    __syncthreads();
  }
  state.store(to, to.head(destination.row, place.head));
}

template <class T>
__global__ void __launch_bounds__(decode::kThreads, 3)
    branch_kernel(const __grid_constant__ BranchArguments arguments) {
  const PoolPlan& plan = arguments.plan;
  const decode::Place<T> place(arguments.grid);
  wait_for_previous_kernel();
  allow_next_kernel();
  const bool opens = place.index < arguments.openings;
  const int64_t end = opens ? 1 : int64_t{arguments.count} * plan.columns;
  const int64_t step = arguments.groups - arguments.openings;
  DELTARELAY_NO_UNROLL
  for (int64_t first = opens ? 0 : place.index - arguments.openings; first < end; first += opens ? 1 : kWarp * step) {
    Checkpoint own;  // Each lane looks at one.
    int begin = 0;
    if (opens) {
      const int slot = arguments.opened[place.index];
      if (lane_index() == 0 && slot != kNotOpened) own = {.row = place.index, .via = {Held::pool, slot}};
    } else if (const int64_t i = first + lane_index() * step; i < end) {
      const auto index = static_cast<int>(i / plan.columns);
      const PlannedSequence sequence = plan.sequences[index];
      own = plan.checkpoint(index, sequence, static_cast<int>(i % plan.columns));
      begin = sequence.begin + own.scanned;
      if (arguments.after_scan ? own.scanned == 0 || own.scanned == own.tokens : own.scanned > 0) own.row = -1;
    }
    DELTARELAY_NO_UNROLL
    for (uint32_t lanes = __ballot_sync(kAllLanes, own.row >= 0); lanes != 0; lanes &= lanes - 1) {
      const auto of_lane = [&](int x) { return __shfl_sync(kAllLanes, x, __popc(~lanes & (lanes - 1))); };
      const StateRow source{static_cast<Held>(of_lane(static_cast<int>(own.via.tensor))), of_lane(own.via.row)};
      const StateRow destination{opens ? Held::openings : Held::checkpoints, of_lane(own.row)};
      const int token = of_lane(begin);
      run_branch(arguments, place, source, destination, token, of_lane(own.tokens - own.scanned));
    }
  }
}

}  // namespace deltarelay::cuda::prefill
