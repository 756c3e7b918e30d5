// The chunk's triangular system. With A = strict_lower(K+ K-^T), kernels use N = -(I + A diag(beta))^-1 A:
//   Z = R + N diag(beta) R,  U = diag(beta) Z = T diag(beta) R;   Y = dU + N^T diag(beta) dU = T^T dU.
// Unlike T, N gives Z = R - A U, which d(beta) needs, for any beta.
#pragma once

#include "cuda/device/tile.cuh"

namespace deltarelay::cuda {

struct alignas(16) InversionScratch {
  static constexpr int kStride = 20;  // free of bank conflicts for transposed reads
  using Square = float[kBlock][kStride];

  Square squares[kTileBlocks * (kTileBlocks + 1) / 2];

  DELTARELAY_DEVICE Square& at(int row, int column) { return squares[row * (row + 1) / 2 + column]; }

  DELTARELAY_DEVICE static void store(Square& square, const Block& block) {
    DELTARELAY_UNROLL
    for (int e = 0; e < 8; e += 2) {
      *reinterpret_cast<float2*>(&square[block_row(e)][block_column(e)]) = {block[e], block[e + 1]};
    }
  }
  DELTARELAY_DEVICE static Block load(const Square& square) {
    return make_block([&](int e) { return square[block_row(e)][block_column(e)]; });
  }
  DELTARELAY_DEVICE static Block load_transposed(const Square& square) {
    return make_block([&](int e) { return square[block_column(e)][block_row(e)]; });
  }
};

/// Replaces a diagonal block of -A by that of N: float32 substitution, with a column in each lane.
DELTARELAY_DEVICE void substitute(InversionScratch::Square& square, const float* beta) {
  const int column = lane_index() % kBlock;
  float solved[kBlock];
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
    for (int row = 1; row < kBlock; ++row) square[row][column] = solved[row];
  }
}

/// Turns rows 16 `block` on of -A, zero from the diagonal on, into those of N. Four warps call this together, and
/// `sync` is their barrier; they need another before `scratch` is written again.
template <class E, class Barrier>
DELTARELAY_DEVICE void invert(Strip& rows, int block, const float* beta, InversionScratch& scratch, Barrier sync) {
  for_each_block([&](int b) {
    if (b <= block) InversionScratch::store(scratch.at(block, b), rows[b]);
  });
  __syncwarp();
  substitute(scratch.at(block, block), beta + block * kBlock);
  sync();

  // N_IJ = (-A_IJ - sum over J < M <= I of N_IM beta A_MJ) (I + beta N_JJ), from right to left.
  DELTARELAY_UNROLL
  for (int middle = kTileBlocks - 1; middle >= 0; --middle) {
    if (middle > block) continue;
    const Block weights = column_values(beta + middle * kBlock) * kTruncationMakeup<E>;
    if (middle == block) {
      rows[middle] = InversionScratch::load(scratch.at(middle, middle));
    } else {
      multiply_add_wide<E>(rows[middle], rows[middle] * weights,
                           InversionScratch::load_transposed(scratch.at(middle, middle)));
    }
    const Block weighted = rows[middle] * weights;
    DELTARELAY_UNROLL
    for (int column = middle - 1; column >= 0; --column) {
      multiply_add_wide<E>(rows[column], weighted, InversionScratch::load_transposed(scratch.at(middle, column)));
    }
  }
}

/// Turns (N W)^T into U^T = (W + diag(beta) N W)^T, where W is diag(beta) R as it was rounded. With the same W in both
/// terms its rounding passes through T, which damps it.
template <class E>
DELTARELAY_DEVICE void to_update(Strip& strip, const OperandStrip<E>& weighted, const float* beta) {
  for_each_block([&](int b) { strip[b] = strip[b] * column_values(beta + b * kBlock) + widen(weighted[b]); });
}

}  // namespace deltarelay::cuda
