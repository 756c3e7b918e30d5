// gradients.cu for GDN in bfloat16, with K from 64 on and V up to 128. A warp holds 16 tokens as rows, since a token's
// decay and norms are then factors of a row, and keeps its rows of dO, Y and Z in registers, so that every tile is read
// once.
#include "cuda/delta_rule/general/gradient_parts.cuh"
#include "cuda/delta_rule/states.cuh"
#include "cuda/device/launch.cuh"

namespace deltarelay::cuda::general {
namespace {

using Element = Bfloat16;
constexpr int kValueTiles = 2;

struct HeadGradientMemory {
  // Tiles: (dO, Y, Z) for each value tile; then for each key tile, (S, dS') for each value tile, k and q.
  TileRing<Element, 8, 3 * kValueTiles + kMaxHeadDim / kTile*(2 * kValueTiles + 2)> ring;
  Tile<Element> query_key;  ///< dP, for q and k as they came, without its diagonal.
  Tile<Element> key_key;    ///< dA
  Tile<Element> staging;
  TokenScales scales;  ///< Here `read` and `write` include beta.
  float query_factors[kChunk];
  float update_factors[kChunk];  ///< beta times the key's factor.
  float decay_high[kChunk];      ///< G as a sum of two floats.
  float decay_low[kChunk];
  float diagonal[kChunk];
  float later[kChunk];    ///< What reaches each token from before it, less what leaves it for the chunk's later ones.
  float written[kChunk];  ///< What leaves it for the next chunk.
  float through[kTileBlocks];
};

/// A warp's work on one chunk and head.
class HeadChunk {
 public:
  DELTARELAY_DEVICE HeadChunk(const GradientArguments& arguments, const Piece& piece)
      : arguments_(arguments),
        problem_(arguments.problem),
        memory_(shared_memory<HeadGradientMemory>()),
        piece_(piece),
        head_(block_index() % problem_.value_heads),
        warp_(warp_index()),
        value_tiles_(tiles_of(problem_.value_dim)) {}

  DELTARELAY_DEVICE void run() {
    const int key_tiles = tiles_of(problem_.key_dim);
    TileStream stream(
        memory_.ring, 3 * value_tiles_ + key_tiles * (2 * value_tiles_ + 2), 1, Flow::forward,
        [&](int i) { return panel(i); }, [](int) {});
    load_scalars();
    product_gradients(stream);
    DELTARELAY_NO_UNROLL
    for (int tile = 0; tile < key_tiles; ++tile) key_tile_gradients(tile, stream);
    if (lane_index() % 4 == 0) {
      DELTARELAY_UNROLL
      for (int half = 0; half < 2; ++half) {
        memory_.later[first_row() + block_row(2 * half)] = later_[half];
        memory_.written[first_row() + block_row(2 * half)] = written_[half];
      }
    }
    through_ = lane_sum(through_);
    if (lane_index() == 0) memory_.through[warp_] = through_;
    __syncthreads();
    if (warp_ == 0) store_gate_gradient();
  }

 private:
  [[nodiscard]] DELTARELAY_DEVICE Chunk chunk() const { return piece_.chunk(0); }
  [[nodiscard]] DELTARELAY_DEVICE int first_row() const { return warp_ * kBlock; }

  [[nodiscard]] DELTARELAY_DEVICE Panel<Element> panel(const TokenTensor& tensor, int head, int tile) const {
    return panel_of<Element>(tensor, chunk(), chunk().length, head, tile);
  }

  [[nodiscard]] DELTARELAY_DEVICE Panel<Element> panel(int i) const {
    if (i < 3 * value_tiles_) {
      return panel(i % 3 == 0   ? arguments_.grad_output
                   : i % 3 == 1 ? arguments_.grad_solved
                                : arguments_.solved,
                   head_, i / 3);
    }
    const int key_tile = (i - 3 * value_tiles_) / (2 * value_tiles_ + 2);
    i = (i - 3 * value_tiles_) % (2 * value_tiles_ + 2);
    if (i >= 2 * value_tiles_) return panel(i % 2 == 0 ? problem_.k : problem_.q, head_ / problem_.group, key_tile);
    return state_panel<Element>(arguments_, piece_, head_, i % 2 == 0, i / 2, key_tile);
  }

  /// g + dt_bias of tokens 2l and 2l + 1.
  DELTARELAY_DEVICE void load_gates(float (&x)[2], const Gate& gate) const {
    const float bias = gate.bias(problem_, head_);
    DELTARELAY_UNROLL
    for (int i = 0; i < 2; ++i) x[i] = token_value(problem_.g, chunk(), head_, 2 * lane_index() + i) + bias;
  }

  DELTARELAY_DEVICE void load_scalars() const {
    const int64_t record = block_index();
    if (const int token = thread_index(); token < kChunk) {
      const auto& scales = *reinterpret_cast<const TokenScales*>(arguments_.prepared.scalars + record * kChunkScalars);
      const float beta = scales.beta[token];
      memory_.scales.query[token] = scales.query[token];
      memory_.scales.read[token] = scales.read[token] * beta;
      memory_.scales.write[token] = scales.write[token] * beta;
      memory_.query_factors[token] = arguments_.prepared.norms[2 * record * kChunk + token];
      memory_.update_factors[token] = arguments_.prepared.norms[(2 * record + 1) * kChunk + token] * beta;
    } else if (warp_ == 2) {
      const Gate gate(problem_, head_);
      float x[2];
      load_gates(x, gate);
      double sums[2];
      cumulative_log2_decay(sums, x, gate, chunk().length);
      split_log2_decay(memory_.decay_high, memory_.decay_low, sums);
    }
  }

  /// dP = lower(dO U^T), dA = -strict_lower(dV U^T), each times the pair's decay, and d(beta) = rowsum(Y Z).
  template <class Stream>
  DELTARELAY_DEVICE void product_gradients(Stream& stream) {
    Strip query_key = {};
    Strip key_key = {};
    for_each_block<kValueTiles>([&](int tile) {
      if (tile >= value_tiles_) return;
      const auto take_rows = [&](OperandStrip<Element>& rows) -> const Tile<Element>& {
        const Tile<Element>& next = stream.next();
        for_each_block([&](int b) { rows[b] = next.load(warp_, b); });
        return next;
      };
      take_rows(grad_output_[tile]);
      take_rows(grad_solved_[tile]);
      const Tile<Element>& solved = take_rows(solved_[tile]);
      for_each_block([&](int b) {
        if (b > warp_) return;
        for_each_block([&](int column) {
          const Operand<Element> earlier = solved.load_right(b, column);
          multiply_add(query_key[b], grad_output_[tile][column], earlier);
          multiply_add(key_key[b], grad_solved_[tile][column], earlier);
        });
      });
    });
    store_beta_gradient(arguments_, chunk(), head_, first_row(), pick_block(key_key, warp_));
    const RowValues for_queries = row_values(memory_.query_factors + first_row());
    const RowValues for_keys = row_values(memory_.update_factors + first_row());
    visit_diagonal(diagonal_of(pick_block(query_key, warp_)) * for_queries * for_keys,
                   [&](int row, float gradient) { memory_.diagonal[first_row() + row] = gradient; });
    const RowValues high = row_values(memory_.decay_high + first_row());
    const RowValues low = row_values(memory_.decay_low + first_row());
    for_each_block([&](int b) {
      if (b > warp_) return;
      const Block earlier_high = column_values(memory_.decay_high + b * kBlock);
      const Block earlier_low = column_values(memory_.decay_low + b * kBlock);
      const Block columns =
          column_values(memory_.update_factors + b * kBlock) * make_block([&](int e) {
            return exp2_approx(high[row_half(e)] - earlier_high[e] + (low[row_half(e)] - earlier_low[e]));
          });
      const auto keep = [&](int e) { return b < warp_ || is_before_diagonal(e); };
      memory_.query_key.store(warp_, b, select(round_to<Element>(query_key[b] * columns * for_queries), keep));
      memory_.key_key.store(warp_, b, select(round_to<Element>(key_key[b] * columns * for_keys * -1.0F), keep));
    });
  }

  [[nodiscard]] DELTARELAY_DEVICE Matrix edge_state(bool entry) const {
    return matrix_of(entry ? arguments_.initial_state : arguments_.grad_final_state, piece_.document, head_);
  }

  /// The next tile of S^T or dS'^T. At a document's edge it comes from the caller's float32 state.
  template <class Stream>
  DELTARELAY_DEVICE const Tile<Element>& next_state(Stream& stream, bool entry, int value_tile, int key_tile) const {
    Tile<Element>& tile = stream.next();
    if (entry ? piece_.starts_document : piece_.ends_document) [[unlikely]] {
      const Matrix edge = edge_state(entry);
      if (!edge.present()) return tile;
      for_each_element([&](int row, int column) {
        *tile.at(column, row) = from_float<Element>(edge.get(key_tile * kTile + row, value_tile * kTile + column));
      });
      __syncthreads();
    }
    return tile;
  }

  /// dO S^T, Y S^T and Z dS'^T
  template <class Stream>
  DELTARELAY_DEVICE void state_gradients(Strip& query, Strip& key, Strip& exit_key, int key_tile, Stream& stream) {
    Block products = {};
    for_each_block<kValueTiles>([&](int tile) {
      if (tile >= value_tiles_) return;
      const Tile<Element>& state = next_state(stream, true, tile, key_tile);
      for_each_block([&](int row) {
        for_each_block([&](int column) {
          const Operand<Element> right = state.load_right_transposed(row, column);
          multiply_add(query[column], grad_output_[tile][row], right);
          multiply_add(key[column], grad_solved_[tile][row], right);
        });
      });
      OperandStrip<Element> own;
      for_each_block([&](int b) { own[b] = state.load(warp_, b); });
      const Tile<Element>& grad_state = next_state(stream, false, tile, key_tile);
      for_each_block([&](int b) { multiply_add(products, own[b], grad_state.load_right(warp_, b)); });
      add_times(exit_key, solved_[tile], grad_state);
    });
    if (holds_diagonal()) through_ += diagonal_of(products)[0] + diagonal_of(products)[1];
  }

  /// c += left (16 rows of `tile` from block `row` on)
  DELTARELAY_DEVICE static void add_rows(Strip& c, const Operand<Element>& left, const Tile<Element>& tile, int row) {
    for_each_block([&](int column) { multiply_add(c[column], left, tile.load_right_transposed(row, column)); });
  }

  template <class Stream>
  DELTARELAY_DEVICE void key_tile_gradients(int tile, Stream& stream) {
    Strip query = {};
    Strip key = {};
    Strip exit_key = {};
    state_gradients(query, key, exit_key, tile, stream);
    const auto scale_rows = [&](Strip& strip, const float* factors) {
      for (Block& block : strip) block = block * row_values(factors + first_row());
    };
    scale_rows(query, memory_.scales.query);
    scale_rows(key, memory_.scales.read);
    scale_rows(exit_key, memory_.scales.write);

    // dQ += dP K;  dK += dA K
    const Tile<Element>& keys = stream.next();
    DELTARELAY_NO_UNROLL
    for (int b = 0; b <= warp_; ++b) {
      add_rows(query, memory_.query_key.load(warp_, b), keys, b);
      add_rows(key, memory_.key_key.load(warp_, b), keys, b);
    }
    OperandStrip<Element> own_keys;
    RowValues later = {};
    RowValues written = {};
    for_each_block([&](int b) {
      own_keys[b] = keys.load(warp_, b);
      add_row_products(later, widen(own_keys[b]), key[b]);
      add_row_products(written, widen(own_keys[b]), exit_key[b]);
      key[b] = key[b] + exit_key[b];
      exit_key[b] = {};
    });

    // dK += dA^T K + dP^T Q. The diagonal stays out of the gate's sum, where it would only cancel.
    DELTARELAY_NO_UNROLL
    for (int b = warp_; b < kTileBlocks; ++b) add_rows(exit_key, memory_.key_key.load_transposed(b, warp_), keys, b);
    const Tile<Element>& queries = stream.next();
    DELTARELAY_NO_UNROLL
    for (int b = warp_; b < kTileBlocks; ++b)
      add_rows(exit_key, memory_.query_key.load_transposed(b, warp_), queries, b);
    const RowValues diagonal = row_values(memory_.diagonal + first_row());
    for_each_block([&](int b) {
      const Block q = widen(queries.load(warp_, b));
      const Block k = widen(own_keys[b]);
      add_row_products(later, q, query[b]);
      add_row_products(later, k, exit_key[b] * -1.0F);
      query[b] = query[b] + k * diagonal;
      key[b] = key[b] + exit_key[b] + q * diagonal;
    });
    DELTARELAY_UNROLL
    for (int half = 0; half < 2; ++half) {
      later_[half] += quad_sum(later[half]);
      written_[half] += quad_sum(written[half]);
    }
    store_rows(arguments_.query_shares, tile, query);
    store_rows(arguments_.key_shares, tile, key);
  }

  /// A warp stages only its own rows, so it waits for no other. The shares' rows are whole vectors.
  DELTARELAY_DEVICE void store_rows(const TokenTensor& shares, int tile, const Strip& strip) const {
    constexpr int kPerRow = kTile / kVector<Element>;
    __syncwarp();
    for_each_block([&](int b) { memory_.staging.store(warp_, b, round_to<Element>(strip[b])); });
    __syncwarp();
    const Panel<Element> to = panel(shares, head_, tile);
    const int column = lane_index() % kPerRow * kVector<Element>;
    for_each_block<kBlock * kPerRow / kWarp>([&](int i) {
      const int row = first_row() + i * (kWarp / kPerRow) + lane_index() / kPerRow;
      if (row >= to.rows || column >= to.columns) return;
      *reinterpret_cast<uint4*>(to.vector_at(row, column)) =
          *reinterpret_cast<const uint4*>(memory_.staging.at(row, column));
    });
  }

  /// The gradient of the log decay is all that crosses from before a token to it or beyond.
  DELTARELAY_DEVICE void store_gate_gradient() const {
    const int first = 2 * lane_index();
    float later[2] = {memory_.later[kChunk - 1 - first], memory_.later[kChunk - 2 - first]};
    float written[2] = {memory_.written[first], memory_.written[first + 1]};
    cumulative_sum(later);
    cumulative_sum(written);
    const float written_before = __shfl_up_sync(kAllLanes, written[1], 1);
    const float through = exp2_approx(memory_.decay_high[kChunk - 1]) *
                          lane_sum<1, kTileBlocks>(memory_.through[lane_index() % kTileBlocks]);
    float gradient[2] = {shuffle_xor(later[1], kWarp - 1) + (first == 0 ? 0 : written_before) + through,
                         shuffle_xor(later[0], kWarp - 1) + written[0] + through};
    for (int i = 0; i < 2; ++i) gradient[i] = first + i < chunk().length ? gradient[i] : 0;
    const Gradients& gradients = arguments_.gradients;
    if (const Gate gate(problem_, head_); gate.active()) {
      float x[2];
      load_gates(x, gate);
      gate.backward(x, gradient);
      const float grad_bias = lane_sum(gradient[0] + gradient[1]);
      const float grad_rate = lane_sum(x[0] + x[1]);
      if (gradients.a_log_shares != nullptr && first == 0) {
        gradients.dt_bias_shares[int64_t{block_index()} * problem_.key_dim] = grad_bias;
        gradients.a_log_shares[int64_t{block_index()} * problem_.key_dim] = grad_rate;
      }
    }
    for (int i = 0; i < 2; ++i) {
      if (first + i >= chunk().length) break;
      store_float(gradients.g.data, gradients.g.dtype, offset_of(gradients.g, chunk(), head_, first + i), gradient[i]);
    }
  }

  const GradientArguments& arguments_;
  const Problem& problem_;
  HeadGradientMemory& memory_;
  Piece piece_;
  int head_;
  int warp_;
  int value_tiles_;
  OperandStrip<Element> grad_output_[kValueTiles];
  OperandStrip<Element> grad_solved_[kValueTiles];
  OperandStrip<Element> solved_[kValueTiles];
  RowValues later_ = {};
  RowValues written_ = {};
  float through_ = 0;
};

__global__ void __launch_bounds__(kWarpgroup)
    head_gradient_kernel(const __grid_constant__ GradientArguments arguments) {
  const Piece piece = piece_at(arguments.problem.schedule, block_index() / arguments.problem.value_heads);
  if (piece.tokens != 0) HeadChunk(arguments, piece).run();
}

}  // namespace

bool head_gradients(const GradientArguments& arguments, void* stream) {
  const Problem& problem = arguments.problem;
  const bool fits = problem.key_dim >= kTile && problem.value_dim <= kValueTiles * kTile;
  if (problem.decay_per_channel || problem.k.dtype != DType::bfloat16 || !fits) return false;
  launch(head_gradient_kernel,
         {int64_t{problem.schedule.slots} * problem.value_heads, kWarpgroup, sizeof(HeadGradientMemory)}, arguments,
         stream);
  return true;
}

}  // namespace deltarelay::cuda::general
