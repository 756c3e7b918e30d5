// matrix @ operand at float32 accuracy, on a strip of 16 columns. Each warp of a block holds 16 rows.
#pragma once

#include "cuda/delta_rule/states.cuh"

namespace deltarelay::cuda {

inline constexpr int kAffineThreads = kMaxHeadDim / kBlock * kWarp;

inline int affine_threads(int rows) { return (rows + kBlock - 1) / kBlock * kWarp; }

struct AffineMemory {
  /// The operand, transposed. The padding avoids bank conflicts.
  alignas(16) float columns[kBlock][kMaxHeadDim + 16];
};

DELTARELAY_DEVICE int affine_row() { return thread_index() / kWarp * kBlock; }

DELTARELAY_DEVICE Block load_strip(const Matrix& matrix, int column) {
  return make_block([&](int e) { return matrix.get(affine_row() + block_row(e), column + block_column(e)); });
}

DELTARELAY_DEVICE void store_strip(const Matrix& matrix, int column, const Block& block) {
  DELTARELAY_UNROLL
  for (int e = 0; e < 8; ++e) matrix.set(affine_row() + block_row(e), column + block_column(e), block[e]);
}

/// A warp's rows of 128 columns of a matrix. The order of a sum is free, so a thread takes four neighbours of each
/// block.
struct Panel {
  static constexpr int kColumns = 2 * kTile;
  float4 quads[kColumns / kBlock][2];

  DELTARELAY_DEVICE void load(const Matrix& matrix, int first) {
    const int column = first + lane_index() % 4 * 4;
    const int row = affine_row() + block_row(0);
    const auto fill = [&](auto quad) {
      DELTARELAY_UNROLL
      for (int i = 0; i < kColumns / 8; ++i) quads[i / 2][i % 2] = quad(row + i % 2 * 8, column + i / 2 * kBlock);
    };
    if (matrix.column_stride == 1 && matrix.columns % kColumns == 0 && matrix.row_stride % 4 == 0 &&
        reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0) {
      fill([&](int i, int j) { return *reinterpret_cast<const float4*>(matrix.data + i * matrix.row_stride + j); });
    } else {
      fill([&](int i, int j) {
        return float4{matrix.get(i, j), matrix.get(i, j + 1), matrix.get(i, j + 2), matrix.get(i, j + 3)};
      });
    }
  }
};

DELTARELAY_DEVICE Operand<float> operand_of(float4 top, float4 bottom) {
  return {{{top.x, top.y}, {bottom.x, bottom.y}, {top.z, top.w}, {bottom.z, bottom.w}}};
}

/// matrix @ operand + sum, for a square matrix. The whole block calls this. The fold's four uses share one copy.
inline DELTARELAY_CALLED Block affine_map(Matrix matrix, Block operand, Block sum) {
  auto& memory = shared_memory<AffineMemory>();
  Panel panel;
  panel.load(matrix, 0);
  __syncthreads();
  const int rows = static_cast<int>(blockDim.x) / kWarp * kBlock;
  for (int row = affine_row(); row < (matrix.columns > Panel::kColumns ? kMaxHeadDim : Panel::kColumns); row += rows) {
    DELTARELAY_UNROLL
    for (int e = 0; e < 8; ++e) memory.columns[block_column(e)][row + block_row(e)] = row < rows ? operand[e] : 0;
  }
  __syncthreads();
  for (int first = 0; first < matrix.columns; first += Panel::kColumns) {
    if (first > 0) panel.load(matrix, first);
    DELTARELAY_UNROLL
    for (int b = 0; b < Panel::kColumns / kBlock; ++b) {
      const auto right = [&](int half) {
        return *reinterpret_cast<const float4*>(
            &memory.columns[block_row(2 * half)][first + b * kBlock + lane_index() % 4 * 4]);
      };
      multiply_add(sum, operand_of(panel.quads[b][0], panel.quads[b][1]), operand_of(right(0), right(1)));
    }
  }
  return sum;
}

}  // namespace deltarelay::cuda
