// Everything about a chunk that does not depend on the state: norms, gates, N and P. One block for each chunk and head.
#include "cuda/delta_rule/channel_decay.cuh"
#include "cuda/delta_rule/general/kernels.h"
#include "cuda/delta_rule/general/tile_stream.cuh"
#include "cuda/delta_rule/inversion.cuh"
#include "cuda/device/dispatch.cuh"

namespace deltarelay::cuda::general {
namespace {

template <class E>
struct PrepareMemory {
  Tile<E> queries;
  Tile<E> keys;
  Tile<E> exit_keys;
  union {
    StepExchange<E> exchanges[2];
    InversionScratch scratch;
  };
  TokenScales scales;
  float query_factors[kChunk];
  float key_factors[kChunk];
  float decay_high[kChunk];  ///< G as a sum of two floats.
  float decay_low[kChunk];
  float bias[kMaxHeadDim];
};

/// A block's chunk and head.
struct Task {
  const Problem& problem;
  const Prepared& prepared;
  Chunk chunk;
  int head;
  int warp;

  [[nodiscard]] DELTARELAY_DEVICE int64_t index() const {
    return static_cast<int64_t>(chunk.slot) * problem.value_heads + head;
  }
  [[nodiscard]] DELTARELAY_DEVICE float* chunk_decays() const {
    return prepared.scalars + index() * kChunkScalars + 4 * kChunk;
  }
  [[nodiscard]] DELTARELAY_DEVICE int query_rows() const { return problem.q.data == nullptr ? 0 : chunk.length; }
};

/// Returns when a key tile of q and of k has arrived.
template <class E>
DELTARELAY_DEVICE void load_tiles(const Task& task, int tile, PrepareMemory<E>& memory) {
  const Problem& problem = task.problem;
  const int key_head = task.head / problem.group;
  __syncthreads();
  start_load(memory.queries, panel_of<E>(problem.q, task.chunk, task.query_rows(), key_head, tile));
  start_load(memory.keys, panel_of<E>(problem.k, task.chunk, task.chunk.length, key_head, tile));
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();
}

/// The bits of g for this warp's tokens and 16 channels, or zero where there is none.
DELTARELAY_DEVICE Block load_gates(const Task& task, int channel) {
  const TokenTensor& g = task.problem.g;
  const int row = task.warp * kBlock + block_row(0);
  channel += block_column(0);
  const int64_t first = offset_of(g, task.chunk, task.head, row, channel);
  const auto load = [&](const auto* data) {
    return make_block([&](int e) {
      const int down = 8 * row_half(e);
      const int across = e % 2 + 8 * (e / 4);
      const bool held = row + down < task.chunk.length && channel + across < g.width;
      return __uint_as_float(held ? data[first + down * g.token_stride + across * g.channel_stride] : 0);
    });
  };
  return g.dtype == DType::float32 ? load(static_cast<const uint32_t*>(g.data))
                                   : load(static_cast<const uint16_t*>(g.data));
}

/// KDA: K+ K-^T and Q+ K-^T, and the decayed tiles.
template <class E>
DELTARELAY_DEVICE void channel_products(Strip& key_key, Strip& query_key, const Task& task, PrepareMemory<E>& memory) {
  const Problem& problem = task.problem;
  const Gate gate(problem, task.head);
  for (int channel = thread_index(); channel < kMaxHeadDim; channel += kWarpgroup) {
    memory.bias[channel] = channel < problem.key_dim ? gate.bias(problem, task.head, channel) : 0;
    task.chunk_decays()[channel] = 0;
  }
  Block next = load_gates(task, 0);
  ChannelDecayProducts<E, true> products(task.warp);
  for (int tile = 0; tile < tiles_of(problem.key_dim); ++tile) {
    load_tiles(task, tile, memory);
    DELTARELAY_NO_UNROLL
    for (int b = 0, channel = tile * kTile; b < kTileBlocks && channel < problem.key_dim; ++b, channel += kBlock) {
      Block x = make_block([&](int e) { return widen_bits(__float_as_uint(next[e]), problem.g.dtype); }) +
                column_values(memory.bias + channel);
      next = load_gates(task, channel + kBlock);
      gate.to_log2_decay(x.x);
      x = make_block([&](int e) { return task.warp * kBlock + block_row(e) < task.chunk.length ? x[e] : 0.0F; });
      StepBlock<E> step = {
          .q = memory.queries.load(task.warp, b), .k = memory.keys.load(task.warp, b), .log2_decay = x};
      StepExchange<E>& exchange = memory.exchanges[b % 2];
      products.add_step(step, exchange, [] { __syncthreads(); });
      memory.queries.store(task.warp, b, step.q);
      memory.keys.store(task.warp, b, step.k);
      memory.exit_keys.store(task.warp, b, step.exit_keys);
      if (thread_index() < kBlock) task.chunk_decays()[channel + lane_index()] = products.chunk_decay(exchange);
    }
    __syncthreads();
    const Prepared& prepared = task.prepared;
    store_tile(memory.queries, panel_of<E>(prepared.queries, task.chunk, task.query_rows(), task.head, tile));
    store_tile(memory.keys, panel_of<E>(prepared.keys, task.chunk, task.chunk.length, task.head, tile));
    store_tile(memory.exit_keys, panel_of<E>(prepared.exit_keys, task.chunk, task.chunk.length, task.head, tile));
  }
  products.finish(key_key, query_key);
  const RowValues query_squares = products.query_squares();
  const RowValues key_squares = products.key_squares();
  DELTARELAY_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = task.warp * kBlock + block_row(2 * half);
    memory.query_factors[row] = problem.scale * norm_factor(problem, query_squares[half]);
    memory.key_factors[row] = norm_factor(problem, key_squares[half]);
  }
}

/// GDN: K K^T and Q K^T, and G.
template <class E>
DELTARELAY_DEVICE void head_products(Strip& key_key, Strip& query_key, const Task& task, PrepareMemory<E>& memory) {
  const Problem& problem = task.problem;
  float x[2];
  DELTARELAY_UNROLL
  for (int i = 0; i < 2; ++i) x[i] = token_value(problem.g, task.chunk, task.head, 2 * lane_index() + i);
  Block query_query = {};
  for (int tile = 0; tile < tiles_of(problem.key_dim); ++tile) {
    load_tiles(task, tile, memory);
    for_each_block([&](int column) {
      const Operand<E> q = memory.queries.load(task.warp, column);
      const Operand<E> k = memory.keys.load(task.warp, column);
      multiply_add(query_query, q, q);
      for_each_block([&](int b) {
        if (b > task.warp) return;
        const Operand<E> other = memory.keys.load(b, column);
        multiply_add(key_key[b], k, other);
        multiply_add(query_key[b], q, other);
      });
    });
  }
  const int first_row = task.warp * kBlock;
  visit_diagonal(query_query, [&](int row, float squares) {
    memory.query_factors[first_row + row] = problem.scale * norm_factor(problem, squares);
  });
  visit_diagonal(pick_block(key_key, task.warp),
                 [&](int row, float squares) { memory.key_factors[first_row + row] = norm_factor(problem, squares); });

  const Gate gate(problem, task.head);
  const float bias = gate.bias(problem, task.head);
  x[0] += bias;
  x[1] += bias;
  double sums[2];
  cumulative_log2_decay(sums, x, gate, task.chunk.length);
  const float chunk_decay = exp2_approx(__shfl_sync(kAllLanes, static_cast<float>(sums[1]), kWarp - 1));
  for (int channel = thread_index(); channel < kMaxHeadDim; channel += kWarpgroup) {
    task.chunk_decays()[channel] = chunk_decay;
  }
  if (task.warp == 0) split_log2_decay(memory.decay_high, memory.decay_low, sums);
}

/// Rows 16 `block` on of -A and P, from the products of q and k as they came. `columns(b)` is all that multiplies block
/// b of both, beside the factors of their rows.
template <class Columns>
DELTARELAY_DEVICE void scale_and_mask(Strip& key_key, Strip& query_key, int block, const RowValues& query_factors,
                                      const RowValues& key_factors, Columns columns) {
  for_each_block([&](int b) {
    if (b > block) {
      key_key[b] = {};
      query_key[b] = {};
      return;
    }
    const Block factors = columns(b);
    key_key[b] = key_key[b] * factors * RowValues{-key_factors[0], -key_factors[1]};
    query_key[b] = query_key[b] * factors * query_factors;
    if (b < block) return;
    key_key[b] = make_block([&](int e) { return is_before_diagonal(e) ? key_key[b][e] : 0.0F; });
    query_key[b] = make_block([&](int e) { return is_before_diagonal(e, 1) ? query_key[b][e] : 0.0F; });
  });
}

template <class E, bool kPerChannel>
__global__ void __launch_bounds__(kWarpgroup, kIsFloat<E>   ? 2
                                              : kPerChannel ? 3
                                                            : 4)
    prepare_kernel(const __grid_constant__ PrepareArguments arguments) {
  const Problem& problem = arguments.problem;
  const Piece piece = piece_at(problem.schedule, block_index() / problem.value_heads);
  if (piece.tokens == 0) return;
  const Task task{problem, arguments.prepared, piece.chunk(0), block_index() % problem.value_heads, warp_index()};
  auto& memory = shared_memory<PrepareMemory<E>>();
  const int token = thread_index() % kChunk;
  const float beta = token_value(problem.beta, task.chunk, task.head, token);

  Strip key_key = {};
  Strip query_key = {};
  if constexpr (kPerChannel) {
    channel_products(key_key, query_key, task, memory);
  } else {
    head_products(key_key, query_key, task, memory);
  }
  if (thread_index() < kChunk) memory.scales.beta[token] = token < task.chunk.length ? activate_beta(problem, beta) : 0;
  __syncthreads();

  const auto decay_between = [&](int later, int earlier) {
    if constexpr (kPerChannel) return 1.0F;
    const float high = memory.decay_high[later] - (earlier < 0 ? 0 : memory.decay_high[earlier]);
    return exp2_approx(high + (memory.decay_low[later] - (earlier < 0 ? 0 : memory.decay_low[earlier])));
  };
  if (thread_index() < kChunk) {
    auto& scales = *reinterpret_cast<TokenScales*>(task.prepared.scalars + task.index() * kChunkScalars);
    scales.beta[token] = memory.scales.beta[token];
    scales.query[token] = memory.query_factors[token] * decay_between(token, -1);
    scales.read[token] = -memory.key_factors[token] * decay_between(token, -1);
    scales.write[token] = memory.key_factors[token] * decay_between(kChunk - 1, token);
    task.prepared.norms[task.index() * 2 * kChunk + token] = memory.query_factors[token];
    task.prepared.norms[(task.index() * 2 + 1) * kChunk + token] = memory.key_factors[token];
  }
  const int first_row = task.warp * kBlock;
  scale_and_mask(key_key, query_key, task.warp, row_values(memory.query_factors + first_row),
                 row_values(memory.key_factors + first_row), [&](int b) {
                   return column_values(memory.key_factors + b * kBlock) * make_block([&](int e) {
                            return decay_between(first_row + block_row(e), b * kBlock + block_column(e));
                          });
                 });
  for_each_block([&](int b) {
    if (b <= task.warp) memory.scratch.put(task.warp, b, key_key[b], b == task.warp);
  });
  invert_diagonal(task.warp, memory.scales.beta, memory.scratch);

  const auto panel = [&](int tile) {
    return panel_of<E>(task.prepared.triangles, task.chunk, task.chunk.length, task.head, tile);
  };
  store_through(memory.queries, panel(1),
                [&] { for_each_block([&](int b) { memory.queries.store(task.warp, b, round_to<E>(query_key[b])); }); });
  store_through(memory.keys, panel(0), [&] {
    for (int b = task.warp + 1; b < kTileBlocks; ++b) memory.keys.store(task.warp, b, {});
    merge_blocks<E>(task.warp, memory.scales.beta, memory.scratch,
                    [&](int b, const Block& block) { memory.keys.store(task.warp, b, round_to<E>(block)); });
  });
}

}  // namespace

void prepare(const PrepareArguments& arguments, void* stream) {
  const Problem& problem = arguments.problem;
  with_element_type(operand_type(problem), [&]<class E>(E) {
    launch(problem.decay_per_channel ? prepare_kernel<E, true> : prepare_kernel<E, false>,
           {int64_t{problem.schedule.slots} * problem.value_heads, kWarpgroup, sizeof(PrepareMemory<E>)}, arguments,
           stream);
  });
}

}  // namespace deltarelay::cuda::general
