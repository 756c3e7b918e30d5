// The forward pass. Everything is transposed, with queries as columns, so the softmax never sums across a vector.
#pragma once

#include "cpu/attention/blocks.h"

namespace deltarelay::cpu::DELTARELAY_TARGET::softmax {

class Forward {
 public:
  Forward(const AttentionProblem& problem, Arena& arena)
      : problem_(problem),
        keys_(arena, problem.key_dim()),
        values_(arena, problem.value_dim()),
        scores_(arena, kBlockTokens) {
    for (QueryBlock& block : blocks_) {
      block.queries = BlockMemory(arena, problem.key_dim());
      block.output = BlockMemory(arena, problem.value_dim());
    }
  }

  void run(const attention::QueryTask& task, const AttentionResult& result) {
    const Band& band = task.band;
    const int count = blocks_for(task.rows.size());
    for (int index = 0; index < count; ++index) start(blocks_[index], task, block_of(task.rows, index));

    const int key_head = task.head / (problem_.heads() / problem_.key_heads());
    const Interval seen = band.columns_of(task.rows);
    for (int key_block = seen.begin / kBlockTokens; key_block < blocks_for(seen.end); ++key_block) {
      const Interval keys = block_of({0, band.columns}, key_block);
      load_matrix(keys_.as_rows(keys), rows_of(problem_.k, band.column_begin, keys, key_head));
      load_matrix(values_.as_rows(keys), rows_of(problem_.v, band.column_begin, keys, key_head));
      for (int index = 0; index < count; ++index) {
        if (overlap(band.columns_of(blocks_[index].tokens), keys)) attend(blocks_[index], task, keys);
      }
    }
    for (int index = 0; index < count; ++index) finish(blocks_[index], task, result);
  }

 private:
  struct QueryBlock {
    Interval tokens;
    BlockMemory queries;  ///< scale Q^T
    BlockMemory output;   ///< O^T, not yet divided by the sums.
    Line maxima[kBlockTiles];
    Line sums[kBlockTiles];
  };

  void start(QueryBlock& block, const attention::QueryTask& task, Interval tokens) const {
    block.tokens = tokens;
    const Matrix rows = keys_.as_rows(tokens);
    load_matrix(rows, rows_of(problem_.q, task.band.row_begin, tokens, task.head), problem_.scale);
    transpose_matrix(block.queries.as_columns(tokens), rows);
    clear(block.output.as_columns(tokens));
    for_each_vector(kBlockTiles, [&](int tile, int column) {
      store(&block.maxima[tile].at[column], splat(-kInfinity));
      store(&block.sums[tile].at[column], Vector{});
    });
  }

  /// S^T = K Q^T, then O^T += V^T P^T.
  void attend(QueryBlock& block, const attention::QueryTask& task, Interval keys) const {
    const Matrix scores = scores_.as_pairs(keys, block.tokens);
    const Matrix output = block.output.as_columns(block.tokens);
    const Band band = task.band.transposed();
    assign(scores, Zero{}, keys_.as_rows(keys) * block.queries.as_columns(block.tokens));
    hide_pairs(scores, band, keys, block.tokens, MaskView::of(problem_.mask, band, Side::keys, task.head), -kInfinity);
    for (int strip = 0; strip < scores.columns; ++strip) {
      exponentiate(scores.strips(strip, 1), output.strips(strip, 1), block.maxima[strip], block.sums[strip]);
    }
    assign(output, output, transposed(values_.as_rows(keys)) * scores);
  }

  /// Turns the scores of 16 queries into weights, and restates what came before against the new maxima.
  static void exponentiate(Matrix scores, Matrix output, Line& maxima, Line& sums) {
    constexpr int kChains = 4;
    const auto larger = [](Vector a, Vector b) { return a > b ? a : b; };
    for (int column = 0; column < kTile; column += kLanes) {
      float* const top = reinterpret_cast<float*>(scores.tiles) + column;
      const int rows = scores.rows * kTile;
      const Vector before = load(&maxima.at[column]);
      Vector chains[kChains] = {before, before, before, before};
      for (int row = 0; row < rows; row += kChains) {
        DELTARELAY_UNROLL
        for (int i = 0; i < kChains; ++i) chains[i] = larger(load(top + (row + i) * kTile), chains[i]);
      }
      const Vector maximum = larger(larger(chains[0], chains[1]), larger(chains[2], chains[3]));
      const Vector reference = maximum == -kInfinity ? Vector{} : maximum;
      Vector sum{};
      _Pragma("GCC unroll 2") for (int row = 0; row < rows; ++row) {
        const Vector weight = exponential(load(top + row * kTile) - reference);
        store(top + row * kTile, weight);
        sum += weight;
      }
      const Vector shrink = exponential(before - reference);
      store(&maxima.at[column], maximum);
      store(&sums.at[column], multiply_add(load(&sums.at[column]), shrink, sum));
      if (sum_lanes(maximum == before ? Vector{} : splat(1)) != 0) scale_columns(output, column, shrink);
    }
  }

  /// One vector's columns of a strip.
  static DELTARELAY_INLINE void scale_columns(Matrix strip, int column, Vector factors) {
    float* const top = reinterpret_cast<float*>(strip.tiles) + column;
    _Pragma("GCC unroll 4") for (int row = 0; row < strip.rows * kTile; ++row) {
      store(top + row * kTile, load(top + row * kTile) * factors);
    }
  }

  void finish(const QueryBlock& block, const attention::QueryTask& task, const AttentionResult& result) const {
    const Matrix output = block.output.as_columns(block.tokens);
    for_each_vector(output.columns, [&](int strip, int column) {
      const Vector sum = load(&block.sums[strip].at[column]);
      scale_columns(output.strips(strip, 1), column, sum == 0.0F ? Vector{} : 1.0F / sum);
    });
    const Matrix rows = values_.as_rows(block.tokens);
    transpose_matrix(rows, output);
    store_matrix(rows_of(result.output, task.band.row_begin, block.tokens, task.head), rows);
    for (int row = 0; row < block.tokens.size(); ++row) {
      const int token = task.band.row_begin + block.tokens.begin + row;
      statistic(result.row_max, token, task.head) = block.maxima[row / kTile].at[row % kTile];
      statistic(result.row_sum, token, task.head) = block.sums[row / kTile].at[row % kTile];
    }
  }

  const AttentionProblem& problem_;
  BlockMemory keys_;
  BlockMemory values_;
  BlockMemory scores_;
  QueryBlock blocks_[kTaskBlocks];
};

inline void forward(const AttentionForwardParams& params, const attention::QueryTask& task, Buffer scratch) {
  Arena arena(scratch);
  Forward(params.problem, arena).run(task, params.result);
}

}  // namespace deltarelay::cpu::DELTARELAY_TARGET::softmax
