// Blocks of tokens: moving them between tensors and tiles, and masking their scores.
#pragma once

#include <cstdint>

#include "cpu/attention/tasks.h"
#include "cpu/simd/functions.h"
#include "cpu/simd/product.h"
#include "cpu/simd/window.h"

namespace deltarelay::cpu::DELTARELAY_TARGET::softmax {

using attention::blocks_for;
using attention::kBlockTokens;
using attention::kTaskBlocks;

inline constexpr int kBlockTiles = kBlockTokens / kTile;
inline constexpr float kInfinity = __builtin_inff();

/// Room for a block of tokens with up to `size` numbers each, as rows or as columns.
class BlockMemory {
 public:
  BlockMemory() = default;
  BlockMemory(Arena& arena, int size)
      : tiles_(Matrix::take(arena, kBlockTiles, tiles_for(size)).tiles), size_tiles_(tiles_for(size)) {}

  [[nodiscard]] Matrix as_rows(Interval tokens) const { return {tiles_, tiles_for(tokens.size()), size_tiles_}; }
  [[nodiscard]] Matrix as_columns(Interval tokens) const { return {tiles_, size_tiles_, tiles_for(tokens.size())}; }
  [[nodiscard]] Matrix as_pairs(Interval rows, Interval columns) const {
    return {tiles_, tiles_for(rows.size()), tiles_for(columns.size())};
  }

 private:
  Tile* tiles_ = nullptr;
  int size_tiles_ = 0;
};

template <class Pass>
std::size_t scratch_bytes(const AttentionProblem& problem) {
  Arena arena;
  const Pass pass(problem, arena);
  return arena.bytes();
}

/// The `index`-th block of `tokens`.
inline Interval block_of(Interval tokens, int index) {
  const int begin = tokens.begin + index * kBlockTokens;
  return {begin, std::min(begin + kBlockTokens, tokens.end)};
}

inline bool overlap(Interval a, Interval b) { return a.begin < b.end && b.begin < a.end; }

/// view[origin + tokens, head], of a view [T, H, size].
inline Window rows_of(const TensorView& view, std::int64_t origin, Interval tokens, std::int64_t head) {
  const std::int64_t offset = (origin + tokens.begin) * view.strides[0] + head * view.strides[1];
  return {static_cast<std::byte*>(view.data) + offset * element_bytes(view.dtype),
          view.dtype,
          tokens.size(),
          static_cast<int>(view.shape[2]),
          view.strides[0],
          view.strides[2]};
}

inline float& statistic(const TensorView& view, std::int64_t token, std::int64_t head) {
  return static_cast<float*>(view.data)[token * view.strides[0] + head * view.strides[1]];
}

/// result = source^T
inline void transpose_matrix(Matrix result, Matrix source) {
  for (int column = 0; column < source.columns; ++column) {
    for (int row = 0; row < source.rows; ++row) {
      transpose_tile(result.tile(column, row).at[0], kTile, source.tile(row, column).at[0], kTile);
    }
  }
}

/// One head's explicit mask, from a band's starts, with the band's rows and columns.
struct MaskView {
  const std::uint8_t* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;

  /// `side` is that of the band's rows.
  static MaskView of(const TensorView& mask, const Band& band, Side side, int head) {
    if (!mask.present()) return {};
    const std::int64_t row_stride = mask.strides[side == Side::queries ? 1 : 2];
    const std::int64_t column_stride = mask.strides[side == Side::queries ? 2 : 1];
    const std::int64_t offset =
        head * mask.strides[0] + band.row_begin * row_stride + band.column_begin * column_stride;
    return {static_cast<const std::uint8_t*>(mask.data) + offset, row_stride, column_stride};
  }
};

/// Sets the pairs that do not meet to `hidden`, whatever they held, and those of the padding too.
inline void hide_pairs(Matrix pairs, const Band& band, Interval rows, Interval columns, MaskView mask, float hidden) {
  const Interval common = band.common_columns(rows);
  const bool whole_tiles = rows.size() % kTile == 0 && columns.size() % kTile == 0;
  if (mask.data == nullptr && whole_tiles && common.begin <= columns.begin && columns.end <= common.end) return;

  Integers lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  for (int row = 0; row < pairs.rows * kTile; ++row) {
    const int token = rows.begin + row;
    const Interval met = token < rows.end ? band.columns_of({token, token + 1}) : Interval{};
    const auto line = [&](int tile) { return pairs.tile(row / kTile, tile).at[row % kTile]; };
    for_each_vector(pairs.columns, [&](int tile, int column) {
      const Integers index = lanes + (columns.begin + tile * kTile + column);
      const Integers shown = (index >= met.begin) & (index < met.end);
      store(line(tile) + column, shown ? load(line(tile) + column) : splat(hidden));
    });
    if (mask.data == nullptr) continue;
    for (int index = std::max(met.begin, columns.begin); index < std::min(met.end, columns.end); ++index) {
      const int column = index - columns.begin;
      float& pair = line(column / kTile)[column % kTile];
      pair = mask.data[token * mask.row_stride + index * mask.column_stride] != 0 ? pair : hidden;
    }
  }
}

}  // namespace deltarelay::cpu::DELTARELAY_TARGET::softmax
