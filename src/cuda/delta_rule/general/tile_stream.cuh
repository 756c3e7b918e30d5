// Moves tiles between memory of any layout and shared memory, in a block of 128 threads.
#pragma once

#include "cuda/delta_rule/schedule.cuh"
#include "cuda/device/tile.cuh"

namespace deltarelay::cuda::general {

/// The first 64 columns of a matrix in memory. What lies outside `rows` and `columns` counts as zero.
template <class E>
struct Panel {
  void* data;
  int64_t first;
  int64_t row_stride;
  int64_t column_stride;
  int rows;
  int16_t columns;
  bool vectorized;
  DType dtype;

  [[nodiscard]] DELTARELAY_DEVICE E* vector_at(int row, int column) const {
    return static_cast<E*>(data) + first + row * row_stride + column;
  }
  [[nodiscard]] DELTARELAY_DEVICE int64_t index_of(int row, int column) const {
    return first + row * row_stride + column * column_stride;
  }
};

/// Columns 64 `tile` on, of `rows` tokens from the start of a chunk.
template <class E>
DELTARELAY_DEVICE Panel<E> panel_of(const TokenTensor& tensor, const Chunk& chunk, int rows, int head, int tile) {
  return {
      tensor.data, offset_of(tensor, chunk, head, 0, tile * kTile),   tensor.token_stride,       tensor.channel_stride,
      rows,        static_cast<int16_t>(tensor.width - tile * kTile), has_vectors_of<E>(tensor), tensor.dtype};
}

template <class E, class Visitor>
DELTARELAY_DEVICE void for_each_vector(Visitor visit) {
  constexpr int kPerRow = kTile / kVector<E>;
  DELTARELAY_UNROLL
  for (int row = 0; row < kTile; row += kWarpgroup / kPerRow) {
    visit(row + thread_index() / kPerRow, thread_index() % kPerRow * kVector<E>);
  }
}

template <class Visitor>
DELTARELAY_DEVICE void for_each_element(Visitor visit) {
  DELTARELAY_NO_UNROLL
  for (int row = thread_index() / kTile; row < kTile; row += kWarpgroup / kTile) visit(row, thread_index() % kTile);
}

/// Complete after `wait_for_copies` and a barrier.
template <class E>
DELTARELAY_DEVICE void start_load(Tile<E>& tile, const Panel<E>& panel) {
  if (panel.vectorized) {
    // The swizzle repeats every eight rows, so both addresses advance by constant steps.
    constexpr int kPerRow = kTile / kVector<E>;
    constexpr int kStep = kWarpgroup / kPerRow;
    const unsigned thread = thread_index();
    const int row = thread / kPerRow;
    const int column = thread % kPerRow * kVector<E>;
    const int rows = column < panel.columns ? panel.rows - row : 0;
    E* const destination = tile.at(row, column);
    const E* source = panel.vector_at(row, column);
    DELTARELAY_UNROLL
    for (int down = 0; down < kTile; down += kStep, source += kStep * panel.row_stride) {
      copy_async(destination + down * kTile, down < rows ? source : panel.data, down < rows);
    }
  } else {
    for_each_element([&](int row, int column) {
      const bool valid = row < panel.rows && column < panel.columns;
      *tile.at(row, column) = valid ? load_element<E>(panel.data, panel.dtype, panel.index_of(row, column)) : E{};
    });
  }
}

/// Without the first `skipped` rows. A scan requests up to 15 tiles for each chunk, and they share this one copy.
template <class E>
DELTARELAY_CALLED void start_load_below(Tile<E>& tile, const Panel<E>& whole, int skipped) {
  Panel<E> panel = whole;
  panel.first += skipped * panel.row_stride;
  panel.rows -= skipped;
  start_load(tile, panel);
}

template <class E>
DELTARELAY_DEVICE void store_tile(const Tile<E>& tile, const Panel<E>& panel) {
  if (panel.vectorized) {
    for_each_vector<E>([&](int row, int column) {
      if (row >= panel.rows || column >= panel.columns) return;
      *reinterpret_cast<uint4*>(panel.vector_at(row, column)) = *reinterpret_cast<const uint4*>(tile.at(row, column));
    });
  } else {
    for_each_element([&](int row, int column) {
      if (row >= panel.rows || column >= panel.columns) return;
      store_element(panel.data, panel.dtype, panel.index_of(row, column), *tile.at(row, column));
    });
  }
}

/// Lets `fill()` write the tile, and stores it.
template <class E, class Fill>
DELTARELAY_DEVICE void store_through(Tile<E>& tile, const Panel<E>& panel, Fill fill) {
  __syncthreads();
  fill();
  __syncthreads();
  store_tile(tile, panel);
}

/// Stores a tile of which warp w holds the columns from 16 w on, transposed.
template <class E>
DELTARELAY_DEVICE void store_transposed(Tile<E>& staging, const Panel<E>& panel, const Strip& strip, float factor = 1) {
  store_through(staging, panel, [&] {
    for_each_block([&](int b) { staging.store_transposed(b, thread_index() / kWarp, round_to<E>(strip[b] * factor)); });
  });
}

template <class E, int kSlots, int kPanels>
struct TileRing {
  Tile<E> tiles[kSlots];
  Panel<E> panels[kPanels];
};

/// Delivers one tile of each panel in turn, chunk after chunk, with the next ones in flight. `on_chunk(step)` may add
/// copies of its own to each chunk's first tile.
template <class E, int kSlots, int kPanels, class OnChunk>
class TileStream {
 public:
  /// Thread i describes panel i by `describe(i)`.
  template <class Describe>
  DELTARELAY_DEVICE TileStream(TileRing<E, kSlots, kPanels>& ring, int panels, int chunks, Flow flow, Describe describe,
                               OnChunk on_chunk)
      : ring_(ring), on_chunk_(on_chunk), panels_(panels), chunks_(chunks), flow_(flow) {
    wait_for_copies<0>();
    __syncthreads();
    if (thread_index() < panels) ring.panels[thread_index()] = describe(thread_index());
    __syncthreads();
    DELTARELAY_NO_UNROLL
    for (int slot = 0; slot < kSlots - 1; ++slot) request(slot);
  }

  /// Valid until the next call.
  DELTARELAY_DEVICE Tile<E>& next() {
    wait_for_copies<kSlots - 2>();
    __syncthreads();
    request(slot_);
    slot_ = slot_ + 1 == kSlots ? 0 : slot_ + 1;
    return ring_.tiles[slot_];
  }

 private:
  DELTARELAY_DEVICE void request(int slot) {
    if (step_ < chunks_) {
      start_load_below(ring_.tiles[slot], ring_.panels[panel_],
                       (flow_ == Flow::forward ? step_ : chunks_ - 1 - step_) * kChunk);
      if (panel_ == 0) on_chunk_(step_);
      if (++panel_ == panels_) {
        panel_ = 0;
        ++step_;
      }
    }
    commit_copies();
  }

  TileRing<E, kSlots, kPanels>& ring_;
  OnChunk on_chunk_;
  int panels_;
  int chunks_;
  Flow flow_;
  int slot_ = kSlots - 1;
  int step_ = 0;
  int panel_ = 0;
};

DELTARELAY_DEVICE int tiles_of(int size) { return (size + kTile - 1) / kTile; }

/// Where a tile of a saved state starts.
DELTARELAY_DEVICE int64_t checkpoint_offset(const Problem& problem, int index, int head, int value_tile, int key_tile) {
  const int64_t state = static_cast<int64_t>(index) * problem.value_heads + head;
  return ((state * tiles_of(problem.value_dim) + value_tile) * tiles_of(problem.key_dim) + key_tile) * kTile * kTile;
}

}  // namespace deltarelay::cuda::general
