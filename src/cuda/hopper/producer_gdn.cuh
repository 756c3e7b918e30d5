// GDN's producer: the warpgroup that works out a chunk's N and P, which do not depend on the state. Its products wait
// behind the consumers', so each starts well before it is needed: Q K^T during the inversion, and K K^T a turn ahead.
#pragma once

#include "cuda/hopper/scan_memory.cuh"

namespace deltarelay::cuda::hopper {

/// Starts left K^T, from the tiles as they were loaded.
template <class E>
DELTARELAY_DEVICE void start_times_keys(Strip& product, const TilePair<E>& left, const TilePair<E>& keys) {
  begin();
  set_product(product, plain(left[0]), transposed(keys[0]));
  add_product(product, plain(left[1]), transposed(keys[1]));
  commit_products();
}

/// The norms of a warp's keys, from the diagonal of K K^T.
DELTARELAY_DEVICE void publish_key_norms(TokenScalars<false>& tokens, const Problem& problem, const Strip& key_key,
                                         int warp) {
  const float* log2_decay = tokens.log2_decay + warp * kBlock;
  const RowValues own = row_values(log2_decay);
  const RowValues squares = diagonal_of(pick_block(key_key, warp));
  const RowValues norms = {norm_factor(problem, squares[0]), norm_factor(problem, squares[1])};
  const RowValues decay = {exp2_approx(log2_decay[kBlock - 1] - own[0]), exp2_approx(log2_decay[kBlock - 1] - own[1])};
  visit_diagonal(norms, [&](int row, float x) { tokens.key_norm[warp * kBlock + row] = x; });
  visit_diagonal(norms * decay, [&](int row, float x) { tokens.leaving[warp * kBlock + row] = x; });
}

/// Calls `emit(b, block)` with a warp's rows of a product with K^T, times `rows`, the keys' norms and each pair's decay.
/// They are zero from the diagonal on, or with a `shift` of 1 after it. Pairs in different blocks split their decay at
/// the end of the earlier one.
template <class Emit>
DELTARELAY_DEVICE void decay_pairs(const Strip& product, const TokenScalars<false>& tokens, int warp,
                                   const RowValues& rows, int shift, Emit emit) {
  const RowValues own = row_values(tokens.log2_decay + warp * kBlock);
  const Block earlier = column_values(tokens.log2_decay + warp * kBlock);
  const Block within = column_values(tokens.key_norm + warp * kBlock) * rows *
                       make_block([&](int e) { return exp2_approx(own[row_half(e)] - earlier[e]); });
  for_each_block([&](int b) {
    if (b < warp && b + 1 < kTileBlocks) {
      const float end = tokens.log2_decay[(b + 1) * kBlock - 1];
      const RowValues entering = rows * RowValues{exp2_approx(own[0] - end), exp2_approx(own[1] - end)};
      emit(b, product[b] * column_values(tokens.leaving + b * kBlock) * entering);
    } else {
      emit(b, make_block(
                  [&](int e) { return b == warp && is_before_diagonal(e, shift) ? product[b][e] * within[e] : 0.0F; }));
    }
  });
}

/// N = -(I + A diag(beta))^-1 A, into the stage. Q K^T starts on the way.
template <class Config>
DELTARELAY_DEVICE void publish_inverse(const ScanContext<Config>& context, int turn, const Strip& key_key,
                                       Strip& query_key) {
  ScanMemory<Config>& memory = context.memory;
  using E = typename Config::E;
  const Role role = context.role;
  auto& tokens = memory.tokens(turn);
  memory.keys_ready.wait(turn);
  publish_key_norms(tokens, context.problem, key_key, role.warp);
  role.sync();
  Strip rows;
  decay_pairs(key_key, tokens, role.warp, row_values(tokens.key_norm + role.warp * kBlock) * RowValues{-1, -1}, 0,
              [&](int b, const Block& block) { rows[b] = block; });
  invert_diagonal(rows, role.warp, tokens.beta, memory.scratch);
  role.sync();
  if constexpr (Config::kQueries) start_times_keys(query_key, memory.queries(turn), memory.keys(turn));
  memory.stage_free.wait(turn - 2);
  merge_blocks<E>(rows, role.warp, tokens.beta, memory.scratch,
                  [&](int b) { store_block(memory.stages[turn % 2].inverse, role.warp, b, round_to<E>(rows[b])); });
  if constexpr (Config::kQueries) finish(query_key);
}

/// P = lower(Q+ K-^T), into the stage.
template <class Config>
DELTARELAY_DEVICE void publish_scores(const ScanContext<Config>& context, int turn, const Strip& query_key) {
  const auto& tokens = context.memory.tokens(turn);
  const int warp = context.role.warp;
  const float scale = context.problem.scale;
  decay_pairs(query_key, tokens, warp, row_values(tokens.query_norm + warp * kBlock) * RowValues{scale, scale}, 1,
              [&](int b, const Block& block) {
                store_block(context.memory.stages[turn % 2].scores, warp, b, round_to<typename Config::E>(block));
              });
}

template <class Config>
DELTARELAY_DEVICE void produce_head_decay(const ScanContext<Config>& context) {
  ScanMemory<Config>& memory = context.memory;
  Strip query_key = {};
  for (int turn = 0;; ++turn) {
    // Past the last turn this multiplies stale tiles, which spares the assembler a choice.
    const bool exists = memory.has_turn(turn);
    if (exists) memory.wait_for_keys(turn);
    Strip key_key;
    start_times_keys(key_key, memory.keys(turn), memory.keys(turn));
    if (turn > 0) {
      if constexpr (Config::kQueries) publish_scores(context, turn - 1, query_key);
      hand_over(context, turn - 1);
    }
    finish(key_key);
    if (!exists) return;
    publish_inverse(context, turn, key_key, query_key);
  }
}

}  // namespace deltarelay::cuda::hopper
