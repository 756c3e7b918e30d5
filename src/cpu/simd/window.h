// Moves data between the caller's tensors, of any type and strides, and tiles.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/simd/convert.h"
#include "cpu/simd/matrix.h"
#include "deltarelay/tensor.h"

namespace deltarelay::cpu::DELTARELAY_TARGET {

constexpr int clamp_to(std::int64_t count, int limit) {
  if (count < 0) return 0;
  return count < limit ? static_cast<int>(count) : limit;
}

/// Two dimensions of a tensor. Sizes and strides count elements.
struct Window {
  std::byte* data = nullptr;
  DType dtype = DType::float32;
  int rows = 0;
  int columns = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;

  /// view[first, second], of a view with four dimensions.
  static Window of_matrix(const TensorView& view, std::int64_t first, std::int64_t second) {
    const std::int64_t offset = first * view.strides[0] + second * view.strides[1];
    return {static_cast<std::byte*>(view.data) + offset * element_bytes(view.dtype),
            view.dtype,
            static_cast<int>(view.shape[2]),
            static_cast<int>(view.shape[3]),
            view.strides[2],
            view.strides[3]};
  }

  [[nodiscard]] Window transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }

  /// The columns that `count` strips of tiles hold, from strip `first` on.
  [[nodiscard]] Window strips(int first, int count) const {
    Window part = *this;
    part.columns = clamp_to(columns - first * kTile, count * kTile);
    if (part.columns > 0) part.data += column_stride * first * kTile * element_bytes(dtype);
    return part;
  }

  [[nodiscard]] Window tile_rows(int first, int count) const { return transposed().strips(first, count).transposed(); }

  /// Whether it is whole tiles of a transposed float32 matrix, as a V-first state is.
  [[nodiscard]] bool is_transpose_of(Matrix matrix) const {
    return dtype == DType::float32 && row_stride == 1 && rows == matrix.rows * kTile &&
           columns == matrix.columns * kTile;
  }
};

template <class To, class From>
DELTARELAY_INLINE void convert_line(To* destination, const From* source, float factor) {
  DELTARELAY_UNROLL
  for (int column = 0; column < kTile; column += kLanes) store(destination + column, load(source + column) * factor);
}

/// Reads `count` elements, and fills the rest of the line with zeros.
template <class Element>
__attribute__((noinline)) void gather_line(float* line, const Element* source, std::int64_t stride, int count,
                                           float factor) {
  Element packed[kTile] = {};
  if (stride == 0 && count == kTile) {
    for (Element& element : packed) element = *source;
  } else {
    for (int column = 0; column < count; ++column) packed[column] = source[column * stride];
  }
  convert_line(line, packed, factor);
}

template <class Element>
__attribute__((noinline)) void scatter_line(Element* destination, std::int64_t stride, int count, const float* line,
                                            float factor) {
  Element packed[kTile];
  convert_line(packed, line, factor);
  for (int column = 0; column < count; ++column) destination[column * stride] = packed[column];
}

/// The first 16 columns of the window's first row.
inline Line load_line(const Window& window) {
  Line line;
  with_element_type(window.dtype, window.data, [&](const auto* data) {
    gather_line(line.at, data, window.column_stride, clamp_to(window.columns, kTile), 1.0F);
  });
  return line;
}

inline void store_line(const Window& window, const Line& line) {
  with_element_type(window.dtype, window.data, [&](auto* data) {
    scatter_line(data, window.column_stride, clamp_to(window.columns, kTile), line.at, 1.0F);
  });
}

/// matrix = factor * window, padded with zeros.
__attribute__((noinline)) inline void load_matrix(Matrix matrix, Window window, float factor = 1) {
  if (factor == 1 && window.is_transpose_of(matrix)) {
    for (int column = 0; column < matrix.columns; ++column) {
      for (int row = 0; row < matrix.rows; ++row) {
        const auto* source = reinterpret_cast<const float*>(window.strips(column, 1).tile_rows(row, 1).data);
        transpose_tile(matrix.tile(row, column).at[0], kTile, source, window.column_stride);
      }
    }
    return;
  }
  if (window.rows < matrix.rows * kTile || tiles_for(window.columns) < matrix.columns) clear(matrix);
  const int dense_tiles = window.column_stride == 1 ? window.columns / kTile : 0;
  with_element_type(window.dtype, window.data, [=](const auto* data) {
    for (int row = 0; row < window.rows; ++row) {
      const auto* source = data + row * window.row_stride;
      const auto line = [=](int tile) { return matrix.tile(row / kTile, tile).at[row % kTile]; };
      int tile = 0;
      for (; tile < dense_tiles; ++tile) convert_line(line(tile), source + tile * kTile, factor);
      for (; tile * kTile < window.columns; ++tile) {
        gather_line(line(tile), source + window.column_stride * tile * kTile, window.column_stride,
                    clamp_to(window.columns - tile * kTile, kTile), factor);
      }
    }
  });
}

/// window = factor * matrix, less its padding.
__attribute__((noinline)) inline void store_matrix(Window window, Matrix matrix, float factor = 1) {
  if (factor == 1 && window.is_transpose_of(matrix)) {
    for (int column = 0; column < matrix.columns; ++column) {
      for (int row = 0; row < matrix.rows; ++row) {
        auto* destination = reinterpret_cast<float*>(window.strips(column, 1).tile_rows(row, 1).data);
        transpose_tile(destination, window.column_stride, matrix.tile(row, column).at[0], kTile);
      }
    }
    return;
  }
  const int dense_tiles = window.column_stride == 1 ? window.columns / kTile : 0;
  with_element_type(window.dtype, window.data, [=](auto* data) {
    for (int row = 0; row < window.rows; ++row) {
      auto* destination = data + row * window.row_stride;
      const auto line = [=](int tile) { return matrix.tile(row / kTile, tile).at[row % kTile]; };
      int tile = 0;
      for (; tile < dense_tiles; ++tile) convert_line(destination + tile * kTile, line(tile), factor);
      for (; tile * kTile < window.columns; ++tile) {
        scatter_line(destination + window.column_stride * tile * kTile, window.column_stride,
                     clamp_to(window.columns - tile * kTile, kTile), line(tile), factor);
      }
    }
  });
}

}  // namespace deltarelay::cpu::DELTARELAY_TARGET
