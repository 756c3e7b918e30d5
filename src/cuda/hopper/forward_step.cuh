// One chunk of the recurrence in a consumer warpgroup, in two schedules. Every strip is transposed:
// [16 state columns, 64 tokens]. Where `saving`, `save()` finds the rounded entry state in its tiles.
#pragma once

#include "cuda/hopper/scan.cuh"

namespace deltarelay::cuda::hopper {

/// R = V - K+ S, from K+ S. A summary has no values.
template <class Config>
DELTARELAY_DEVICE void to_residual(Strip& strip, const Turn<Config>& turn) {
  scale_columns(strip, turn.scalars().scales.read);
  if constexpr (!Config::kSummary) {
    const auto& values = turn.stage().values[turn.role.group];
    for_each_block([&](int b) { strip[b] = strip[b] + widen(values.load_transposed(b, turn.role.warp)); });
  }
}

/// Rounds W = diag(beta) R, and starts N W in R's place. `to_update` then gives U = T diag(beta) R.
template <class Config>
DELTARELAY_DEVICE void start_solve(Strip& strip, OperandStrip<typename Config::E>& weighted, const Turn<Config>& turn) {
  const auto& left = turn.left_side(weighted, strip, turn.scalars().scales.beta);
  begin();
  set_product(strip, left, transposed(turn.stage().inverse));
  commit_products();
}

/// With products in flight beside each other, and the state fed from registers. S' is still running on return.
template <class Config, class Save>
DELTARELAY_DEVICE void overlapped_step(const Turn<Config>& turn, State& state, Strip& output, bool saving, Save save) {
  const TokenScales& scales = turn.scalars().scales;
  const auto& keys = turn.memory.keys(turn.number);
  const auto& queries = turn.memory.queries(turn.number);

  // K+ S and Q+ S
  OperandStrip<typename Config::E> left;
  OperandStrip<typename Config::E> right;
  round_strip(left, state.strips[0]);
  round_strip(right, state.strips[1]);
  turn.wait_until_prepared();
  turn.decay(state);
  Strip update;
  begin(left, right, state.strips[0], state.strips[1]);
  set_product(update, left, transposed(keys[0]));
  add_product(update, right, transposed(keys[1]));
  set_product(output, left, transposed(queries[0]));
  add_product(output, right, transposed(queries[1]));
  commit_products();
  if (saving) {
    store_rows(turn.rounded_state()[0], turn.role.warp, left);
    store_rows(turn.rounded_state()[1], turn.role.warp, right);
    fence_shared_for_async();
    __syncwarp();
    save();
  }

  // U = T diag(beta) (V - K+ S)
  turn.wait_for_values();
  finish(update, output);
  to_residual(update, turn);
  start_solve(update, left, turn);
  scale_columns(output, scales.query);
  finish(update);
  to_update(update, left, scales.beta);

  // O = Q+ S + P U
  round_strip(left, update);
  begin(output, left);
  add_product(output, left, transposed(turn.stage().scores));
  commit_products();

  // S' = diag(gamma) S + Ke^T U
  turn.start_update(state, turn.left_side(right, update, scales.write), turn.memory.exit_keys(turn.number));
  finish<1>(output);
}

/// One product at a time, and the state fed through shared memory: 48 registers fewer.
template <class Config, class Save>
DELTARELAY_DEVICE void lean_step(const Turn<Config>& turn, State& state, Strip& output, bool saving, Save save) {
  const TokenScales& scales = turn.scalars().scales;
  auto& rounded = turn.rounded_state();

  // U = T diag(beta) (V - K+ S)
  store_rows(rounded[0], turn.role.warp, state.strips[0]);
  store_rows(rounded[1], turn.role.warp, state.strips[1]);
  fence_shared_for_async();
  turn.role.sync();
  turn.wait_until_prepared();
  if (saving) save();
  turn.decay(state);
  Strip update;
  begin(state.strips[0], state.strips[1]);
  turn.set_times_transpose(update, rounded, turn.memory.keys(turn.number));
  commit_products();
  turn.wait_for_values();
  finish(update);
  to_residual(update, turn);
  OperandStrip<typename Config::E> operands;
  start_solve(update, operands, turn);
  finish(update);
  for_each_block(
      [&](int b) { update[b] = update[b] * column_values(scales.beta + b * kBlock) + turn.left_block(operands, b); });

  // S' = diag(gamma) S + Ke^T U
  turn.start_update(state, turn.left_side(operands, update, scales.write), turn.memory.exit_keys(turn.number));
  finish(state.strips[0], state.strips[1], update);
  // O = Q+ S + P U
  const auto& left = turn.left_side(operands, update);
  begin();
  turn.set_times_transpose(output, rounded, turn.memory.queries(turn.number));
  commit_products();
  finish(output);
  scale_columns(output, scales.query);
  begin(output);
  add_product(output, left, transposed(turn.stage().scores));
  commit_products();
  finish(output);
}

}  // namespace deltarelay::cuda::hopper
