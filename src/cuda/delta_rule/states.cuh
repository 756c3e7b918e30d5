// Moves float32 states and summaries between memory and a warp's registers.
#pragma once

#include "cuda/delta_rule/schedule.cuh"
#include "cuda/device/tile.cuh"

namespace deltarelay::cuda {

/// One head's matrix. Outside its bounds, and everywhere if it is absent, reads give zero and writes do nothing.
struct Matrix {
  float* data;
  int64_t row_stride;
  int64_t column_stride;
  int rows;
  int columns;

  [[nodiscard]] DELTARELAY_DEVICE bool present() const { return rows > 0; }
  [[nodiscard]] DELTARELAY_DEVICE Matrix transposed() const { return {data, column_stride, row_stride, columns, rows}; }
  [[nodiscard]] DELTARELAY_DEVICE Matrix from_column(int first) const {
    return present() ? Matrix{data + first * column_stride, row_stride, column_stride, rows, columns - first} : *this;
  }
  [[nodiscard]] DELTARELAY_DEVICE float get(int row, int column) const {
    return row < rows && column < columns ? data[row * row_stride + column * column_stride] : 0;
  }
  DELTARELAY_DEVICE void set(int row, int column, float x) const {
    if (row < rows && column < columns) data[row * row_stride + column * column_stride] = x;
  }
};

DELTARELAY_DEVICE Matrix matrix_of(const StateTensor& states, int index, int head) {
  index -= states.first;
  if (index < 0 || index >= states.count) return {};
  return {states.data + index * states.index_stride + head * states.head_stride, states.row_stride,
          states.column_stride, states.rows, states.columns};
}

DELTARELAY_DEVICE Matrix inflow_of(const Boundaries& boundaries, const Piece& piece, Flow flow, int range, int head) {
  return piece.opens(flow) ? matrix_of(boundaries.document_inflow, piece.document, head)
                           : matrix_of(boundaries.range_inflow, range, head);
}

DELTARELAY_DEVICE Matrix outflow_of(const Boundaries& boundaries, const Piece& piece, Flow flow, int head) {
  return piece.closes(flow) ? matrix_of(boundaries.document_outflow, piece.document, head) : Matrix{};
}

/// A warp's 16 rows, from `row` on, of a matrix of up to 64 `kTiles` columns. With `kWhole` its sizes are multiples
/// of 16, which spares the registers that a test of each element takes.
template <int kTiles, bool kWhole = false>
struct WarpRows {
  Strip strips[kTiles];

  template <class Visitor>
  DELTARELAY_DEVICE void visit(Visitor visitor) {
    DELTARELAY_UNROLL
    for (int b = 0; b < kTiles * kTileBlocks; ++b) visitor(strips[b / kTileBlocks][b % kTileBlocks], b * kBlock);
  }

  /// Calls `visitor(held, stored)` for each element. One pointer walks the matrix, so that no table of addresses takes
  /// registers from the main loop.
  template <class Visitor>
  DELTARELAY_DEVICE void walk(const Matrix& matrix, int row, int column, Visitor visitor) {
    if (kWhole && row >= matrix.rows) return;
    const int columns = matrix.columns - column;
    row = opaque(row + block_row(0));
    column = opaque(column + block_column(0));
    float* place = matrix.data + row * matrix.row_stride + column * matrix.column_stride;
    DELTARELAY_UNROLL
    for (int octet = 0; octet < kTiles * kTile / 8; ++octet, place = opaque(place + 8 * matrix.column_stride)) {
      if (kWhole && octet % 2 == 0 && 8 * octet >= columns) return;
      DELTARELAY_UNROLL
      for (int e = 0; e < 4; ++e) {
        if (!kWhole && (row + 8 * (e / 2) >= matrix.rows || column + 8 * octet + e % 2 >= matrix.columns)) continue;
        visitor(strips[octet / 8][octet / 2 % kTileBlocks][octet % 2 * 4 + e],
                place[8 * (e / 2) * matrix.row_stride + e % 2 * matrix.column_stride]);
      }
    }
  }

  DELTARELAY_DEVICE void load(const Matrix& matrix, int row, int first_column = 0, float factor = 1) {
    visit([](Block& block, int) { block = {}; });
    if (matrix.present())
      walk(matrix, row, first_column, [&](float& held, const float& stored) { held = stored * factor; });
  }

  DELTARELAY_DEVICE void store(const Matrix& matrix, int row, int first_column = 0, float factor = 1) {
    if (matrix.present()) walk(matrix, row, first_column, [&](float held, float& stored) { stored = held * factor; });
  }

  /// `diagonal` times the identity of `size` rows.
  DELTARELAY_DEVICE void set_identity(int row, int size, float diagonal) {
    row = opaque(row + block_row(0));
    const int distance = row - block_column(0);
    const RowValues own = {row < size ? diagonal : 0, row + 8 < size ? diagonal : 0};
    visit([&](Block& block, int column) {
      block = make_block(
          [&](int e) { return distance == column + e % 2 + 8 * (e / 4 - row_half(e)) ? own[row_half(e)] : 0.0F; });
    });
  }

  DELTARELAY_DEVICE float squared_norm() {
    RowValues sums[2] = {};
    visit([&](Block& block, int column) { add_row_products(sums[column / kBlock % 2], block, block); });
    return lane_sum((sums[0][0] + sums[0][1]) + (sums[1][0] + sums[1][1]));
  }
};

/// A transition is carried at this multiple, which keeps it clear of float16's subnormals until it has faded.
inline constexpr float kTransitionScale = 256;

/// The square of a transition's Frobenius norm, were all its rows like those of a warp.
DELTARELAY_DEVICE float whole_squared_norm(float squared_norm, int key_dim) {
  const int warps = (key_dim + kBlock - 1) / kBlock;
  return squared_norm * static_cast<float>(warps) / (kTransitionScale * kTransitionScale);
}

DELTARELAY_DEVICE bool has_faded(const Summaries& summaries, float squared_norm, int key_dim) {
  return whole_squared_norm(squared_norm, key_dim) < summaries.fade_threshold * summaries.fade_threshold;
}

DELTARELAY_DEVICE bool has_half_faded(const Summaries& summaries, float squared_norm, int key_dim) {
  return whole_squared_norm(squared_norm, key_dim) < summaries.fade_threshold;
}

DELTARELAY_DEVICE int step_of(Flow flow) { return flow == Flow::forward ? 1 : -1; }

/// The part through which the flow leaves one of the scan's ranges.
DELTARELAY_DEVICE int part_at_cut(const Summaries& summaries, int range) {
  return range * summaries.parts + (summaries.flow == Flow::forward ? summaries.parts - 1 : 0);
}

/// The `index`-th of the scan's ranges that `needed_ranges` counts.
DELTARELAY_DEVICE int needed_range(const Summaries& summaries, int index) {
  return index + (summaries.flow == Flow::backward && !summaries.whole_documents ? 1 : 0);
}

/// Whether nothing before two links in a row matters after them.
DELTARELAY_DEVICE bool starts_chain(Fade before, Fade here) {
  return here == Fade::whole || (here == Fade::half && before != Fade::none);
}

DELTARELAY_DEVICE Fade* fades_of(const Summaries& summaries, const Problem& problem, int index, int head) {
  return summaries.fades + (static_cast<int64_t>(index) * problem.value_heads + head) * kFadeFlags;
}

/// Where the summary of one piece and head goes.
struct SummaryPlace {
  Matrix offset;
  Matrix transition;
  Fade* fades;
};

DELTARELAY_DEVICE SummaryPlace summary_place(const Summaries& summaries, const Problem& problem, const Piece& piece,
                                             int range, int head) {
  if (piece.starts_document && piece.ends_document) {
    return {matrix_of(summaries.document_offset, piece.document, head),
            matrix_of(summaries.document_transition, piece.document, head), nullptr};
  }
  const int index = piece.closes(summaries.flow) ? problem.schedule.ranges + range : range;
  return {matrix_of(summaries.offset, index, head), matrix_of(summaries.transition, index, head),
          fades_of(summaries, problem, index, head)};
}

/// The pieces of a range that need a summary: the one that leaves it, and those of the documents that are asked for.
struct SummaryPieces {
  const Summaries& summaries;
  const Range& range;

  [[nodiscard]] DELTARELAY_DEVICE bool all() const { return summaries.whole_documents && summaries.only_document < 0; }
  [[nodiscard]] DELTARELAY_DEVICE int count() const {
    return all() ? range.documents() : summaries.whole_documents ? 2 : 1;
  }
  [[nodiscard]] DELTARELAY_DEVICE Piece operator[](int step) const {
    if (!all() && step == 0) return range.leaving(summaries.flow);
    const Piece piece = range.piece_of(all() ? range.first_document() + step : summaries.only_document);
    return all() || piece.closes(summaries.flow) ? piece : Piece{};
  }
};

}  // namespace deltarelay::cuda
