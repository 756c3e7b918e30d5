// The warpgroup that works out all of a chunk that does not depend on the state: KDA's decayed tiles, N and P.
#pragma once

#include "cuda/hopper/scan_memory.cuh"

namespace deltarelay::cuda::hopper {

/// GDN's K K^T and Q K^T, from the tiles as they were loaded, and the norms of k.
template <class Config>
DELTARELAY_DEVICE void head_products(Strip& key_key, Strip& query_key, const ScanContext<Config>& context, int turn) {
  const auto& q = context.memory.queries(turn);
  const auto& k = context.memory.keys(turn);
  // The norms of q come with the cleared tail, and a whole chunk has none to wait for.
  (context.memory.ticket(turn).step.chunk.length < kChunk ? context.memory.keys_ready : context.memory.keys_loaded)
      .wait(turn);
  begin();
  set_product(key_key, plain(k[0]), transposed(k[0]));
  add_product(key_key, plain(k[1]), transposed(k[1]));
  if constexpr (Config::kQueries) {
    set_product(query_key, plain(q[0]), transposed(k[0]));
    add_product(query_key, plain(q[1]), transposed(k[1]));
  }
  commit_products();
  context.memory.keys_ready.wait(turn);
  finish(key_key);
  if constexpr (Config::kQueries) pin(query_key);
  const int warp = context.role.warp;
  visit_diagonal(pick_block(key_key, warp), [&](int row, float squares) {
    context.memory.norms(turn).key[warp * kBlock + row] = norm_factor(context.problem, squares);
  });
  context.role.sync();
}

/// One thread's share of KDA's g, which comes straight from the L2 cache, `kAhead` blocks ahead. Every type and row takes
/// the same four loads: with a choice among them, the assembler would wait for each at once.
template <int kAhead>
class GateReader {
 public:
  DELTARELAY_DEVICE GateReader(const TokenTensor& g, const Chunk& chunk, int head, int warp)
      : dtype_(g.dtype), remaining_(chunk.length - warp * kBlock - block_row(0)) {
    const int bytes = element_bytes(dtype_);
    DELTARELAY_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = min(warp * kBlock + block_row(2 * half), chunk.length - 1);
      rows_[half] =
          static_cast<const char*>(g.data) + offset_of(g, chunk, head, row) * bytes + (block_column(0) * bytes & ~7);
    }
    DELTARELAY_UNROLL
    for (int step = 0; step < kAhead; ++step) request(step, step);
  }

  DELTARELAY_DEVICE void request(int slot, int step) {
    const int octet_bytes = dtype_ == DType::float32 ? 32 : 16;
    DELTARELAY_UNROLL
    for (int p = 0; p < 4; ++p)
      bits_[slot].pair[p] = *reinterpret_cast<const float2*>(rows_[p % 2] + (2 * step + p / 2) * octet_bytes);
  }

  /// Of the step that was requested into a slot.
  [[nodiscard]] DELTARELAY_DEVICE Block log2_decay(int slot, const Gate& gate, const float* bias) const {
    const auto widened = [&]<class G>(G) {
      return make_block([&](int e) {
        return unpack_pair<G>(
            __float_as_uint(lane_index() % 2 == 0 ? bits_[slot].pair[e / 2].x : bits_[slot].pair[e / 2].y), e % 2);
      });
    };
    Block x = widen(bits_[slot]);
    if (dtype_ == DType::float32 && !gate.active()) {
      x = x * kLog2E;
    } else {
      if (dtype_ != DType::float32) x = dtype_ == DType::bfloat16 ? widened(Bfloat16{}) : widened(Float16{});
      if (gate.active()) x = x + column_values(bias);
      gate.to_log2_decay(x.x);
    }
    return make_block([&](int e) { return 8 * row_half(e) < remaining_ ? x[e] : 0.0F; });
  }

 private:
  DType dtype_;
  int remaining_;
  const char* rows_[2];
  Operand<float> bits_[kAhead];
};

/// KDA's K+ K-^T and Q+ K-^T, its decayed tiles, and the norms.
template <class Config>
DELTARELAY_DEVICE void channel_products(Strip& key_key, Strip& query_key, const ScanContext<Config>& context,
                                        const Gate& gate, int turn) {
  using E = typename Config::E;
  constexpr int kBlocks = kHeadDim / kBlock;
  ScanMemory<Config>& memory = context.memory;
  const int warp = context.role.warp;

  constexpr int kCount = Config::kStepBlocks;
  GateReader<kCount> reader(context.problem.g, memory.ticket(turn).step.chunk, context.head(), warp);
  ChannelDecayProducts<E, Config::kQueries, !Config::kLoadsTriangles> sums(warp);
  memory.keys_ready.wait(turn);
  context.role.sync();  // the exchanges take the place of the last inversion's scratch
  DELTARELAY_NO_UNROLL
  for (int first = 0; first < kBlocks; first += kCount) {
    const auto place = [&](TilePair<E>& tiles, int b) {
      return tiles[b / kTileBlocks].data + Tile<E>::template matrix_offset<false>(warp, b % kTileBlocks);
    };
    StepBlock<E> blocks[kCount] = {};
    DELTARELAY_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (Config::kQueries) load_matrices<false>(blocks[i].q.pair, place(memory.queries(turn), first + i));
      load_matrices<false>(blocks[i].k.pair, place(memory.keys(turn), first + i));
      blocks[i].log2_decay = reader.log2_decay(i, gate, memory.bias + (first + i) * kBlock);
    }
    DELTARELAY_UNROLL
    for (int i = 0; i < kCount; ++i) reader.request(i, min(first + kCount + i, kBlocks - 1));
    StepExchange<E>* exchanges = memory.exchanges + (first & kCount);
    sums.add_step(blocks, exchanges, [&] { context.role.sync(); });
    DELTARELAY_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (Config::kQueries) store_matrices<false>(place(memory.queries(turn), first + i), blocks[i].q.pair);
      store_matrices<false>(place(memory.keys(turn), first + i), blocks[i].k.pair);
      store_matrices<false>(place(memory.exit_keys(turn), first + i), blocks[i].exit_keys.pair);
    }
    if (warp == 0) {
      const int i = lane_index() / kBlock % kCount;
      memory.scalars[turn % 2].decay[(first + i) * kBlock + lane_index() % kBlock] = sums.chunk_decay(exchanges[i]);
    }
  }
  sums.finish(key_key, query_key);
  const RowValues query_squares = sums.query_squares();
  const RowValues key_squares = sums.key_squares();
  DELTARELAY_UNROLL
  for (int half = 0; half < 2; ++half) {
    memory.norms(turn).query[warp * kBlock + block_row(2 * half)] = norm_factor(context.problem, query_squares[half]);
    memory.norms(turn).key[warp * kBlock + block_row(2 * half)] = norm_factor(context.problem, key_squares[half]);
  }
  context.role.sync();
}

/// N and P from the products, into the stage.
template <class Config>
DELTARELAY_DEVICE void publish_triangles(const ScanContext<Config>& context, int turn, Strip& key_key,
                                         Strip& query_key) {
  ScanMemory<Config>& memory = context.memory;
  const auto& ticket = memory.ticket(turn);
  auto& stage = memory.stages[turn % 2];
  const int warp = context.role.warp;
  const int first_row = warp * kBlock;
  const float scale = context.problem.scale;
  const RowValues own_decay = Config::kPerChannel ? RowValues{} : row_values(ticket.log2_decay + first_row);
  const RowValues query_factors =
      Config::kQueries ? row_values(memory.norms(turn).query + first_row) * RowValues{scale, scale} : RowValues{};
  scale_and_mask(key_key, query_key, warp, query_factors, row_values(memory.norms(turn).key + first_row), [&](int b) {
    const Block norms = column_values(memory.norms(turn).key + b * kBlock);
    if constexpr (Config::kPerChannel) return norms;
    const Block earlier = column_values(ticket.log2_decay + b * kBlock);
    return norms * make_block([&](int e) { return exp2_approx(own_decay[row_half(e)] - earlier[e]); });
  });
  memory.stage_free.wait(turn - 2);
  if constexpr (Config::kQueries) store_rows(stage.scores, warp, query_key);
  if (warp < 2) publish_scales(context, turn, warp * kWarp + lane_index());
  invert<typename Config::E>(key_key, warp, ticket.beta, memory.scratch, [&] { context.role.sync(); });
  store_rows(stage.inverse, warp, key_key);
}

template <class Config>
DELTARELAY_DEVICE void produce(const ScanContext<Config>& context) {
  ScanMemory<Config>& memory = context.memory;
  const Gate gate(context.problem, context.head());
  if (Config::kPerChannel && gate.active()) {
    const int channel = thread_index() % kWarpgroup;
    memory.bias[channel] = head_value(context.problem.dt_bias, context.head(), channel);
  }

  for (int turn = 0;; ++turn) {
    memory.ticket_ready.wait(turn);
    if (memory.ticket(turn).step.chunk.length == 0) return;
    Strip key_key;
    Strip query_key = {};
    if constexpr (Config::kPerChannel) {
      channel_products(key_key, query_key, context, gate, turn);
    } else {
      head_products(key_key, query_key, context, turn);
    }
    if constexpr (Config::kLoadsTriangles) {
      if (context.role.warp < 2) publish_scales(context, turn, thread_index() % kChunk);
    } else {
      publish_triangles(context, turn, key_key, query_key);
    }
    if (const int length = memory.ticket(turn).step.chunk.length; length < kChunk) {
      memory.values_loaded.wait(turn);
      for (auto& tile : memory.stages[turn % 2].values) clear_tail(tile, length);
      if (Config::kLoadsTriangles) clear_tail(memory.stages[turn % 2].inverse, length);
      if (Config::kLoadsTriangles) clear_tail(memory.stages[turn % 2].scores, length);
    }
    fence_shared_for_async();
    arrive_as_warp(memory.prepared[turn]);
  }
}

}  // namespace deltarelay::cuda::hopper
