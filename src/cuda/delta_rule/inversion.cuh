// The chunk's triangular system. With A = strict_lower(K+ K-^T), kernels use N = -(I + A diag(beta))^-1 A:
//   Z = R + N diag(beta) R,  U = diag(beta) Z = T diag(beta) R;   Y = dU + N^T diag(beta) dU = T^T dU.
// Unlike T, N gives Z = R - A U, which d(beta) needs, for any beta.
#pragma once

#include "cuda/device/tile.cuh"

namespace deltarelay::cuda {

struct alignas(16) InversionScratch {
  static constexpr int kStride = 20;  // free of bank conflicts for transposed accesses
  using Square = float[kBlock][kStride];

  Square squares[kTileBlocks * (kTileBlocks + 1) / 2];

  DELTARELAY_DEVICE static int index_of(int row, int column) { return (row * (row + 1) >> 1) + column; }
  DELTARELAY_DEVICE Square& at(int row, int column) { return squares[index_of(row, column)]; }

  DELTARELAY_DEVICE static void store(Square& square, const Block& block) {
    DELTARELAY_UNROLL
    for (int e = 0; e < 8; e += 2) {
      *reinterpret_cast<float2*>(&square[block_row(e)][block_column(e)]) = {block[e], block[e + 1]};
    }
  }

  // The right side of a product is kept transposed, with the even rows of each octet before the odd ones. A load of
  // 8x8 matrices then hands each thread the two neighbours that it needs.
  DELTARELAY_DEVICE static int place_of(int row) { return (row & 8) + row % 2 * 4 + row % 8 / 2; }

  DELTARELAY_DEVICE static void store_right(Square& square, const Block& block) {
    DELTARELAY_UNROLL
    for (int e = 0; e < 8; ++e) square[block_column(e)][place_of(block_row(0)) + 8 * row_half(e)] = block[e];
  }
  /// Takes block (`row`, `column`) of -A, on or below the diagonal.
  DELTARELAY_DEVICE void put(int row, int column, const Block& block, bool diagonal) {
    diagonal ? store(at(row, column), block) : store_right(at(row, column), block);
  }

  DELTARELAY_DEVICE static Block load_as_stored(const Square& square) {
    return make_block([&](int e) { return square[block_column(e)][place_of(block_row(0)) + 8 * row_half(e)]; });
  }
  /// The row that this lane names to `load_transposed`, in the first square.
  [[nodiscard]] DELTARELAY_DEVICE const float* lane_row() const {
    return &squares[0][lane_index() % 8][lane_index() / 8 * 4];
  }
  DELTARELAY_DEVICE static Block load_transposed(const float* lane_row, int row, int column) {
    const float* place = lane_row + index_of(row, column) * kBlock * kStride;
    uint32_t halves[2][4];
    load_matrices<false>(halves[0], place);
    load_matrices<false>(halves[1], place + 8 * kStride);
    return make_block([&](int e) { return __uint_as_float(halves[row_half(e)][e / 4 * 2 + e % 2]); });
  }
};

/// Replaces a diagonal block of -A by that of N: float32 substitution, with a column in each lane of half a warp.
/// It leaves as the right side of a product, from the lanes that `write`.
DELTARELAY_DEVICE void substitute(InversionScratch::Square& square, const float* beta, bool write) {
  const int column = lane_index() % kBlock;
  float solved[kBlock] = {};
  float weighted[kBlock] = {};
  DELTARELAY_UNROLL
  for (int row = 1; row < kBlock; ++row) {
    float sum = square[row][column];
    DELTARELAY_UNROLL
    for (int first = 0; first < row; first += 4) {
      const float4 four = *reinterpret_cast<const float4*>(&square[row][first]);
      const float factors[4] = {four.x, four.y, four.z, four.w};
      DELTARELAY_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (first + i > 0 && first + i < row) sum += factors[i] * weighted[first + i];
      }
    }
    solved[row] = sum;
    weighted[row] = sum * beta[row];
  }
  __syncwarp();
  if (write) {
    DELTARELAY_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = i / 2 * 8 + i % 2;
      *reinterpret_cast<float4*>(&square[column][InversionScratch::place_of(row)]) = {solved[row], solved[row + 2],
                                                                                      solved[row + 4], solved[row + 6]};
    }
  }
}

/// The first half of the inversion, once each of four warps has `put` its rows of -A, zero from the diagonal on.
DELTARELAY_DEVICE void invert_diagonal(int block, const float* beta, InversionScratch& scratch) {
  __syncwarp();
  substitute(scratch.at(block, block), beta + block * kBlock, lane_index() < kBlock);
}

/// The same for blocks `first` and `first + 1` in one warp, after a barrier. It reads shared memory half as often.
DELTARELAY_DEVICE void invert_two_diagonals(int first, const float* beta, InversionScratch& scratch) {
  const int block = first + lane_index() / kBlock;
  substitute(scratch.at(block, block), beta + block * kBlock, true);
}

/// The second half, after a barrier: N_IJ = (-A_IJ - sum over J < M <= I of N_IM beta A_MJ) (I + beta N_JJ), from right
/// to left. `emit(b, block)` takes each up to the diagonal. Another barrier must come before `scratch` is written
/// again.
template <class E, class Emit>
DELTARELAY_DEVICE void merge_blocks(int block, const float* beta, InversionScratch& scratch, Emit emit) {
  constexpr int kLast = kTileBlocks - 1;
  const float* lane_row = scratch.lane_row();
  Strip rows;
  for_each_block([&](int b) {
    if (b < kLast) rows[b] = InversionScratch::load_as_stored(scratch.at(block, min(b, block)));
  });
  DELTARELAY_UNROLL
  for (int middle = kLast; middle >= 0; --middle) {
    if (middle > block) continue;
    if (middle == kLast) rows[kLast] = InversionScratch::load_as_stored(scratch.at(kLast, kLast));
    const auto right = [&](int column) { return InversionScratch::load_transposed(lane_row, middle, column); };
    const Block weights = column_values(beta + middle * kBlock) * kTruncationMakeup<E>;
    Block next = right(max(middle - 1, 0));  // Each load starts a product ahead.
    if (middle < kLast && middle < block) {
      multiply_add_wide<E>(rows[middle], rows[middle] * weights, middle == 0 ? next : right(middle));
    }
    const Block weighted = rows[middle] * weights;
    DELTARELAY_UNROLL
    for (int column = middle - 1; column >= 0; --column) {
      const Block current = next;
      if (column > 0) next = right(column - 1);
      multiply_add_wide<E>(rows[column], weighted, current);
    }
    emit(middle, rows[middle]);
  }
}

/// Turns (N W)^T into U^T = (W + diag(beta) N W)^T, where W is diag(beta) R as it was rounded. With the same W in both
/// terms its rounding passes through T, which damps it.
template <class E>
DELTARELAY_DEVICE void to_update(Strip& strip, const OperandStrip<E>& weighted, const float* beta) {
  for_each_block([&](int b) { strip[b] = strip[b] * column_values(beta + b * kBlock) + widen(weighted[b]); });
}

}  // namespace deltarelay::cuda
