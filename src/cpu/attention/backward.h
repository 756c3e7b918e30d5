// The backward pass. A task holds some keys with their gradients, and walks the queries that see them:
//
//   P = exp(S - max) / sum    dS = P * (dO V^T - rowsum(dO * O))    dV += P^T dO    dK += dS^T Q    dQ += dS K
#pragma once

#include <sched.h>

#include "cpu/attention/blocks.h"

namespace deltarelay::cpu::DELTARELAY_TARGET::softmax {

class Backward {
 public:
  Backward(const AttentionProblem& problem, Arena& arena)
      : problem_(problem),
        queries_(arena, problem.key_dim()),
        grad_output_(arena, problem.value_dim()),
        grad_queries_(arena, problem.key_dim()),
        weights_(arena, kBlockTokens),
        grad_scores_(arena, kBlockTokens) {
    for (KeyBlock& block : blocks_) {
      for (BlockMemory* each : {&block.keys, &block.key_columns, &block.grad_keys}) {
        *each = BlockMemory(arena, problem.key_dim());
      }
      for (BlockMemory* each : {&block.value_columns, &block.grad_values}) {
        *each = BlockMemory(arena, problem.value_dim());
      }
    }
  }

  void prepare(const AttentionBackwardParams& params, const attention::QueryTask& task, float* dots) const {
    const Band& band = task.band;
    for (int index = 0; index < blocks_for(task.rows.size()); ++index) {
      const Interval block = block_of(task.rows, index);
      if (band.columns_of(block).empty()) {
        if (params.accumulate_queries) continue;
        clear(grad_queries_.as_rows(block));
        store_matrix(rows_of(params.grad_q, band.row_begin, block, task.head), grad_queries_.as_rows(block));
        continue;
      }
      for (int first = block.begin; first < block.end; first += kTile) {
        const Interval rows{first, std::min(first + kTile, block.end)};
        const Matrix output = blocks_[0].grad_values.as_rows(rows);
        load_matrix(output, rows_of(params.result.output, band.row_begin, rows, task.head));
        load_matrix(grad_output_.as_rows(rows), rows_of(params.grad_output, band.row_begin, rows, task.head));
        const Line line = row_dots(output, grad_output_.as_rows(rows));
        std::memcpy(dots + task.head * problem_.q.shape[0] + band.row_begin + first, line.at,
                    rows.size() * sizeof(float));
      }
    }
  }

  void run(const AttentionBackwardParams& params, const attention::KeyTask& task, const float* dots) {
    const Band& band = task.band;
    const Interval keys{task.index * task.span, std::min((task.index + 1) * task.span, band.rows)};
    const Interval seeing = band.columns_of(keys);
    if (seeing.empty() && params.accumulate_keys) return;
    count_ = blocks_for(keys.size());
    for (int index = 0; index < count_; ++index) start(blocks_[index], task, block_of(keys, index));

    // From the last queries to the first: that way a task needs first what the one before it finished first.
    const int group = problem_.heads() / problem_.key_heads();
    for (int block = blocks_for(seeing.end) - 1; block >= seeing.begin / kBlockTokens; --block) {
      for (int head = task.key_head * group; head < (task.key_head + 1) * group; ++head) {
        visit(params, task, block_of({0, band.columns}, block), head, dots);
      }
    }
    for (int index = 0; index < count_; ++index) {
      const KeyBlock& block = blocks_[index];
      write(rows_of(params.grad_k, band.row_begin, block.tokens, task.key_head), block.grad_keys.as_rows(block.tokens),
            params.accumulate_keys, queries_.as_rows(block.tokens));
      write(rows_of(params.grad_v, band.row_begin, block.tokens, task.key_head),
            block.grad_values.as_rows(block.tokens), params.accumulate_keys, grad_output_.as_rows(block.tokens));
    }
  }

 private:
  struct KeyBlock {
    Interval tokens;
    BlockMemory keys;           ///< scale K
    BlockMemory key_columns;    ///< K^T
    BlockMemory value_columns;  ///< V^T
    BlockMemory grad_keys;
    BlockMemory grad_values;
  };

  struct RowStatistics {
    float maximum = 0;
    float inverse_sum = 0;
    float dot = 0;
  };

  void start(KeyBlock& block, const attention::KeyTask& task, Interval tokens) const {
    block.tokens = tokens;
    const Window keys = rows_of(problem_.k, task.band.row_begin, tokens, task.key_head);
    const Matrix key_rows = block.grad_keys.as_rows(tokens);
    const Matrix value_rows = block.grad_values.as_rows(tokens);
    load_matrix(block.keys.as_rows(tokens), keys, problem_.scale);
    load_matrix(key_rows, keys);
    load_matrix(value_rows, rows_of(problem_.v, task.band.row_begin, tokens, task.key_head));
    transpose_matrix(block.key_columns.as_columns(tokens), key_rows);
    transpose_matrix(block.value_columns.as_columns(tokens), value_rows);
    clear(key_rows);
    clear(value_rows);
  }

  /// One block of one head's queries against all the keys of the task.
  void visit(const AttentionBackwardParams& params, const attention::KeyTask& task, Interval rows, int head,
             const float* dots) {
    const Band band = task.band.transposed();
    load_matrix(queries_.as_rows(rows), rows_of(problem_.q, band.row_begin, rows, head), problem_.scale);
    load_matrix(grad_output_.as_rows(rows), rows_of(params.grad_output, band.row_begin, rows, head));
    for (RowStatistics& row : statistics_) row = {};
    for (int row = 0; row < rows.size(); ++row) {
      const int token = band.row_begin + rows.begin + row;
      const float sum = statistic(params.result.row_sum, token, head);
      if (sum == 0) continue;
      statistics_[row] = {statistic(params.result.row_max, token, head), 1 / sum,
                          dots[head * problem_.q.shape[0] + token]};
    }

    const Interval seen = band.columns_of(rows);
    const int turn = task.index - seen.begin / task.span;
    Matrix grad_queries = grad_queries_.as_rows(rows);
    int* turns = nullptr;
    if (turn > 0 || seen.end > blocks_[count_ - 1].tokens.end) {
      const std::int64_t tile_row = std::int64_t{head} * tiles_for(band.rows) + rows.begin / kTile;
      grad_queries.tiles = reinterpret_cast<Tile*>(task.query_sums) + tile_row * grad_queries.columns;
      turns = task.turns + std::int64_t{head} * blocks_for(band.rows) + rows.begin / kBlockTokens;
      while (__atomic_load_n(turns, __ATOMIC_ACQUIRE) != turn) sched_yield();
    }
    if (turn == 0) clear(grad_queries);
    const MaskView mask = MaskView::of(problem_.mask, band, Side::queries, head);
    for (int index = 0; index < count_; ++index) {
      if (overlap(seen, blocks_[index].tokens)) add_gradients(blocks_[index], band, rows, mask, grad_queries);
    }
    if (seen.end > blocks_[count_ - 1].tokens.end) return __atomic_store_n(turns, turn + 1, __ATOMIC_RELEASE);
    write(rows_of(params.grad_q, band.row_begin, rows, head), grad_queries, params.accumulate_queries,
          queries_.as_rows(rows));
  }

  void add_gradients(const KeyBlock& block, const Band& band, Interval rows, MaskView mask, Matrix grad_queries) const {
    const Interval keys = block.tokens;
    const Matrix weights = weights_.as_pairs(rows, keys);
    const Matrix grad_scores = grad_scores_.as_pairs(rows, keys);
    assign(weights, Zero{}, queries_.as_rows(rows) * block.key_columns.as_columns(keys));
    assign(grad_scores, Zero{}, grad_output_.as_rows(rows) * block.value_columns.as_columns(keys));
    hide_pairs(weights, band, rows, keys, mask, -kInfinity);
    for (int strip = 0; strip < weights.columns; ++strip) {
      for_each_row_vector(weights.rows, [&](int tile, int row, int column) {
        const RowStatistics& own = statistics_[tile * kTile + row];
        float* const score = &weights.tile(tile, strip).at[row][column];
        float* const gradient = &grad_scores.tile(tile, strip).at[row][column];
        const Vector weight = exponential(load(score) - own.maximum) * own.inverse_sum;
        store(score, weight);
        store(gradient, weight * (load(gradient) - own.dot));
      });
    }
    const Matrix grad_values = block.grad_values.as_rows(keys);
    const Matrix grad_keys = block.grad_keys.as_rows(keys);
    assign(grad_values, grad_values, transposed(weights) * grad_output_.as_rows(rows));
    assign(grad_keys, grad_keys, transposed(grad_scores) * queries_.as_rows(rows));
    assign(grad_queries, grad_queries, grad_scores * block.keys.as_rows(keys));
  }

  static void write(Window window, Matrix gradient, bool accumulate, Matrix spare) {
    if (accumulate) {
      load_matrix(spare, window);
      add(gradient, spare);
    }
    store_matrix(window, gradient);
  }

  const AttentionProblem& problem_;
  BlockMemory queries_;  // scale Q
  BlockMemory grad_output_;
  BlockMemory grad_queries_;
  BlockMemory weights_;
  BlockMemory grad_scores_;
  RowStatistics statistics_[kBlockTokens];
  KeyBlock blocks_[kTaskBlocks];
  int count_ = 0;
};

inline void prepare_backward(const AttentionBackwardParams& params, const attention::QueryTask& task, float* dots,
                             Buffer scratch) {
  Arena arena(scratch);
  Backward(params.problem, arena).prepare(params, task, dots);
}

inline void backward(const AttentionBackwardParams& params, const attention::KeyTask& task, const float* dots,
                     Buffer scratch) {
  Arena arena(scratch);
  Backward(params.problem, arena).run(params, task, dots);
}

}  // namespace deltarelay::cpu::DELTARELAY_TARGET::softmax
