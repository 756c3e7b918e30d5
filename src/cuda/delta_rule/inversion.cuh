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

  DELTARELAY_DEVICE Square& at(int row, int column) { return squares[row * (row + 1) / 2 + column]; }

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
  /// Takes block (`row`, `column`) of -A.
  DELTARELAY_DEVICE void put(int row, int column, const Block& block) {
    if (column < row && column + 1 < kTileBlocks) store_right(at(row, column), block);
    if (column == row) store(at(row, column), block);
  }

  DELTARELAY_DEVICE static Block load_as_stored(const Square& square) {
    return make_block([&](int e) { return square[block_column(e)][place_of(block_row(0)) + 8 * row_half(e)]; });
  }
  DELTARELAY_DEVICE static Block load_transposed(const Square& square) {
    uint32_t halves[2][4];
    load_matrices<false>(halves[0], &square[lane_index() % 8][lane_index() / 8 * 4]);
    load_matrices<false>(halves[1], &square[lane_index() % 8 + 8][lane_index() / 8 * 4]);
    return make_block([&](int e) { return __uint_as_float(halves[row_half(e)][e / 4 * 2 + e % 2]); });
  }
};

/// Replaces a diagonal block of -A by that of N: float32 substitution, with a column in each lane. It leaves
/// as the right side of a product.
DELTARELAY_DEVICE void substitute(InversionScratch::Square& square, const float* beta) {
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
  if (lane_index() < kBlock) {
    DELTARELAY_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = i / 2 * 8 + i % 2;
      *reinterpret_cast<float4*>(&square[column][InversionScratch::place_of(row)]) = {solved[row], solved[row + 2],
                                                                                      solved[row + 4], solved[row + 6]};
    }
  }
}

/// The first half of `invert`, once the warp's blocks have been `put`.
DELTARELAY_DEVICE void invert_diagonal(int block, const float* beta, InversionScratch& scratch) {
  __syncwarp();
  substitute(scratch.at(block, block), beta + block * kBlock);
}

/// The second half, after a barrier: N_IJ = (-A_IJ - sum over J < M <= I of N_IM beta A_MJ) (I + beta N_JJ), from right
/// to left. `emit(b, block)` takes each of the four.
template <class E, class Emit>
DELTARELAY_DEVICE void merge_blocks(int block, const float* beta, InversionScratch& scratch, Emit emit) {
  Block rows[kTileBlocks - 1];
  DELTARELAY_UNROLL
  for (int b = 0; b + 1 < kTileBlocks; ++b)
    rows[b] = InversionScratch::load_as_stored(scratch.at(block, min(b, block)));
  DELTARELAY_UNROLL
  for (int middle = kTileBlocks - 1; middle >= 0; --middle) {
    if (middle > block) {
      emit(middle, Block{});
      continue;
    }
    const Block weights = column_values(beta + middle * kBlock) * kTruncationMakeup<E>;
    const auto right = [&](int column) { return InversionScratch::load_transposed(scratch.at(middle, column)); };
    Block own = middle + 1 < kTileBlocks ? rows[min(middle, kTileBlocks - 2)]
                                         : InversionScratch::load_as_stored(scratch.at(middle, middle));
    if (middle < block && middle + 1 < kTileBlocks) multiply_add_wide<E>(own, own * weights, right(middle));
    emit(middle, own);
    const Block weighted = own * weights;
    DELTARELAY_UNROLL
    for (int column = middle - 1; column >= 0; --column) multiply_add_wide<E>(rows[column], weighted, right(column));
  }
}

/// Turns rows 16 `block` on of -A, zero from the diagonal on, into those of N. Four warps call this together, and
/// `sync` is their barrier; they need another before `scratch` is written again.
template <class E, class Barrier>
DELTARELAY_DEVICE void invert(Strip& rows, int block, const float* beta, InversionScratch& scratch, Barrier sync) {
  for_each_block([&](int b) { scratch.put(block, b, rows[b]); });
  invert_diagonal(block, beta, scratch);
  sync();
  merge_blocks<E>(block, beta, scratch, [&](int b, const Block& merged) { rows[b] = merged; });
}

/// Turns (N W)^T into U^T = (W + diag(beta) N W)^T, where W is diag(beta) R as it was rounded. With the same W in both
/// terms its rounding passes through T, which damps it.
template <class E>
DELTARELAY_DEVICE void to_update(Strip& strip, const OperandStrip<E>& weighted, const float* beta) {
  for_each_block([&](int b) { strip[b] = strip[b] * column_values(beta + b * kBlock) + widen(weighted[b]); });
}

}  // namespace deltarelay::cuda
