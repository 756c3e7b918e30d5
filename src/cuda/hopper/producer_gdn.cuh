// GDN's producers: the warpgroups that work out a chunk's N and P, which do not depend on the state.
#pragma once

#include "cuda/hopper/scan_memory.cuh"

namespace deltarelay::cuda::hopper {

/// left K^T, from the tiles as they were loaded.
template <class E>
DELTARELAY_DEVICE void times_keys(Strip& product, const TilePair<E>& left, const TilePair<E>& keys) {
  begin();
  set_product(product, plain(left[0]), transposed(keys[0]));
  add_product(product, plain(left[1]), transposed(keys[1]));
  commit_products();
  finish(product);
}

template <class E>
DELTARELAY_DEVICE void publish_query_norms(TokenScalars<false>& tokens, const Problem& problem,
                                           const TilePair<E>& queries, int warp) {
  Block squares[2] = {};
  if (problem.normalize_qk) {
    DELTARELAY_UNROLL
    for (int b = 0; b < 2 * kTileBlocks; ++b) {
      const Operand<E> rows = queries[b % 2].load(warp, b / 2);
      multiply_add(squares[b % 2], rows, rows);
    }
  }
  visit_diagonal(squares[0] + squares[1],
                 [&](int row, float x) { tokens.query_norm[warp * kBlock + row] = norm_factor(problem, x); });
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

/// Calls `emit(b, block)` with a warp's rows of a product with K^T, times `rows`, the keys' norms and each pair's
/// decay. They are zero from the diagonal on, or with a `shift` of 1 after it. Pairs in different blocks split their
/// decay at the end of the earlier one.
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

/// N = -(I + A diag(beta))^-1 A, into the stage.
template <class Config>
DELTARELAY_DEVICE void publish_inverse(const ScanContext<Config>& context, int turn) {
  using E = typename Config::E;
  ScanMemory<Config>& memory = context.memory;
  const Role role = context.role;
  auto& tokens = memory.tokens(turn);
  InversionScratch& scratch = memory.scratch_of(turn);
  Strip key_key;
  memory.wait_for_keys(turn);
  if constexpr (Config::kQueries) publish_query_norms(tokens, context.problem, memory.queries(turn), role.warp);
  times_keys(key_key, memory.keys(turn), memory.keys(turn));
  memory.keys_ready.wait(turn);
  publish_key_norms(tokens, context.problem, key_key, role.warp);
  role.sync();
  decay_pairs(key_key, tokens, role.warp, row_values(tokens.key_norm + role.warp * kBlock) * RowValues{-1, -1}, 0,
              [&](int b, const Block& block) { scratch.put(role.warp, b, block); });
  invert_diagonal(role.warp, tokens.beta, scratch);
  role.sync();
  OperandStrip<E> inverse;
  merge_blocks<E>(role.warp, tokens.beta, scratch, [&](int b, const Block& block) { inverse[b] = round_to<E>(block); });
  memory.wait_for_triangles(turn);
  store_rows(memory.stages[turn % 2].inverse, role.warp, inverse);
}

/// P = lower(Q+ K-^T), into the stage.
template <class Config>
DELTARELAY_DEVICE void publish_scores(const ScanContext<Config>& context, int turn) {
  ScanMemory<Config>& memory = context.memory;
  const auto& tokens = memory.tokens(turn);
  const int warp = context.role.warp;
  const float scale = context.problem.scale;
  Strip query_key;
  times_keys(query_key, memory.queries(turn), memory.keys(turn));
  decay_pairs(query_key, tokens, warp, row_values(tokens.query_norm + warp * kBlock) * RowValues{scale, scale}, 1,
              [&](int b, const Block& block) {
                store_block(memory.stages[turn % 2].scores, warp, b, round_to<typename Config::E>(block));
              });
}

template <class Config>
DELTARELAY_DEVICE void produce_head_decay(const ScanContext<Config>& context) {
  ScanMemory<Config>& memory = context.memory;
  for (int turn = context.role.group - kConsumers; memory.has_turn(turn); turn += Config::kProducers) {
    if constexpr (Config::kLoadsTriangles) {
      memory.keys_ready.wait(turn);
      memory.wait_for_triangles(turn);
    } else {
      publish_inverse(context, turn);
    }
    if constexpr (Config::kQueries && !Config::kLoadsTriangles) publish_scores(context, turn);
    hand_over(context, turn);
  }
}

}  // namespace deltarelay::cuda::hopper
