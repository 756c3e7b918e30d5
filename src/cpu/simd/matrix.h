// float32 matrices made of 16 x 16 tiles, and the operations on them that are not products.
#pragma once

#include <cstddef>
#include <cstring>

#include "core/arena.h"
#include "cpu/simd/vector.h"
#include "cpu/tiles.h"

namespace deltarelay::cpu::DELTARELAY_TARGET {

/// One row of a tile, or one number for each token of a chunk.
struct alignas(64) Line {
  float at[kTile];
};

struct alignas(64) Tile {
  float at[kTile][kTile];
};

/// A view of tiles in column-major order, so that a strip of 16 columns is contiguous. Sizes count tiles.
/// What lies past a tensor's true size is zero, so no kernel has an edge case.
struct Matrix {
  Tile* tiles = nullptr;
  int rows = 0;
  int columns = 0;

  static Matrix take(Arena& arena, int rows, int columns) {
    return {arena.take<Tile>(static_cast<std::size_t>(rows) * columns), rows, columns};
  }

  [[nodiscard]] Tile& tile(int row, int column) const { return tiles[column * rows + row]; }
  [[nodiscard]] Matrix strips(int first, int count) const { return {&tile(0, first), rows, count}; }
  [[nodiscard]] std::size_t bytes() const { return sizeof(Tile) * rows * columns; }
};

inline Matrix as_matrix(Tile& tile) { return {&tile, 1, 1}; }
inline void clear(Matrix matrix) { std::memset(matrix.tiles, 0, matrix.bytes()); }
inline void copy(Matrix destination, Matrix source) { std::memcpy(destination.tiles, source.tiles, source.bytes()); }

/// Calls `visit(tile, column)` for each vector of a row that is `tiles` wide.
template <class Visit>
DELTARELAY_INLINE void for_each_vector(int tiles, Visit visit) {
  for (int tile = 0; tile < tiles; ++tile) {
    DELTARELAY_UNROLL
    for (int column = 0; column < kTile; column += kLanes) visit(tile, column);
  }
}

/// Calls `visit(tile, row, column)` for each vector of `tiles` tiles, in memory order.
template <class Visit>
DELTARELAY_INLINE void for_each_row_vector(int tiles, Visit visit) {
  for (int tile = 0; tile < tiles; ++tile) {
    _Pragma("GCC unroll 4") for (int row = 0; row < kTile; ++row) {
      DELTARELAY_UNROLL
      for (int column = 0; column < kTile; column += kLanes) visit(tile, row, column);
    }
  }
}

inline void add(Matrix sum, Matrix term) {
  for_each_row_vector(sum.rows * sum.columns, [=](int tile, int row, int column) {
    float* target = &sum.tiles[tile].at[row][column];
    store(target, load(target) + load(&term.tiles[tile].at[row][column]));
  });
}

/// result = diag(factors) source, for 16 rows. The two may be the same.
inline void scale_rows(Matrix result, Matrix source, const Line& factors) {
  for_each_row_vector(source.columns, [=, &factors](int tile, int row, int column) {
    store(&result.tiles[tile].at[row][column], load(&source.tiles[tile].at[row][column]) * factors.at[row]);
  });
}

/// rowsum(a * b), for 16 rows.
inline Line row_dots(Matrix a, Matrix b) {
  constexpr int kRows = 8;
  Line dots;
  for (int first = 0; first < kTile; first += kRows) {
    Vector sums[kRows / 4][4] = {};
    for_each_vector(a.columns, [&](int tile, int column) {
      DELTARELAY_UNROLL
      for (int row = 0; row < kRows; ++row) {
        Vector& sum = sums[row / 4][row % 4];
        sum = multiply_add(load(&a.tiles[tile].at[first + row][column]), load(&b.tiles[tile].at[first + row][column]),
                           sum);
      }
    });
    store_quad(&dots.at[first], sum_lanes(sums[0]));
    store_quad(&dots.at[first + 4], sum_lanes(sums[1]));
  }
  return dots;
}

/// rowsum(a * b), one line for each row of tiles. It reads both in memory order, since they exceed the first cache.
inline void tall_row_dots(Line* dots, Matrix a, Matrix b) {
  Vector sums[kMaxTiles][kTile / 4][4];
  std::memset(sums, 0, a.rows * sizeof sums[0]);
  for (int strip = 0; strip < a.columns; ++strip) {
    const Tile* a_tiles = &a.tile(0, strip);
    const Tile* b_tiles = &b.tile(0, strip);
    for_each_row_vector(a.rows, [&](int tile, int row, int column) {
      Vector& sum = sums[tile][row / 4][row % 4];
      sum = multiply_add(load(&a_tiles[tile].at[row][column]), load(&b_tiles[tile].at[row][column]), sum);
    });
  }
  for (int tile = 0; tile < a.rows; ++tile) {
    for (int row = 0; row < kTile; row += 4) store_quad(&dots[tile].at[row], sum_lanes(sums[tile][row / 4]));
  }
}

inline float sum_of(const Line& line) {
  Vector sum{};
  for_each_vector(1, [&](int /*tile*/, int column) { sum += load(&line.at[column]); });
  return sum_lanes(sum);
}

/// Transposes 16 x 16 floats between arrays whose rows are the given numbers of floats apart.
DELTARELAY_INLINE void transpose_tile(float* result, std::ptrdiff_t result_stride, const float* source,
                                      std::ptrdiff_t source_stride) {
  for (int row = 0; row < kTile; row += kLanes) {
    for (int column = 0; column < kTile; column += kLanes) {
      Vector block[kLanes];
      DELTARELAY_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) block[lane] = load(source + (row + lane) * source_stride + column);
      transpose_lanes(block);
      DELTARELAY_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) store(result + (column + lane) * result_stride + row, block[lane]);
    }
  }
}

/// result = source^T, for a single row or column of tiles.
inline void transpose(Matrix result, Matrix source) {
  for (int index = 0; index < source.rows * source.columns; ++index) {
    transpose_tile(result.tiles[index].at[0], kTile, source.tiles[index].at[0], kTile);
  }
}

}  // namespace deltarelay::cpu::DELTARELAY_TARGET
