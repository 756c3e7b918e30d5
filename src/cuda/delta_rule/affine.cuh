// matrix @ operand at float32 accuracy, on a strip of 16 columns. Each warp of a block holds 16 rows. With so few
// warps, time follows the count of their instructions.
#pragma once

#include "cuda/delta_rule/states.cuh"

namespace deltarelay::cuda {

inline constexpr int kAffineThreads = kMaxHeadDim / kBlock * kWarp;
inline constexpr int kPanelColumns = 2 * kTile;

inline int affine_threads(int rows) { return (rows + kBlock - 1) / kBlock * kWarp; }

/// The operand, transposed, and split once for all warps. The padding avoids bank conflicts.
struct AffineMemory {
  using Columns = float[kBlock][kMaxHeadDim + 16];

  alignas(16) Columns heads;
  Columns tails;
};

DELTARELAY_DEVICE int affine_row() { return thread_index() / kWarp * kBlock; }

/// Where elements `e` and `e + 1` of a strip lie in a packed matrix whose sizes are multiples of 16.
DELTARELAY_DEVICE float2& packed_pair(const Matrix& matrix, int column, int e) {
  float* row = matrix.data + (affine_row() + block_row(e)) * matrix.columns + column + block_column(0);
  return reinterpret_cast<float2*>(row)[e / 4 * 4];
}

/// `kPacked` promises such a matrix.
template <bool kPacked = false>
DELTARELAY_DEVICE Block load_strip(const Matrix& matrix, int column) {
  if constexpr (kPacked) {
    Operand<float> pairs;
    for_each_block<4>([&](int p) { pairs.pair[p] = packed_pair(matrix, column, 2 * p); });
    return widen(pairs);
  }
  return make_block([&](int e) { return matrix.get(affine_row() + block_row(e), column + block_column(e)); });
}

template <bool kPacked = false>
DELTARELAY_DEVICE void store_strip(const Matrix& matrix, int column, const Block& block) {
  if constexpr (kPacked) {
    for_each_block<4>([&](int p) { packed_pair(matrix, column, 2 * p) = {block[2 * p], block[2 * p + 1]}; });
  } else {
    for_each_block<8>([&](int e) { matrix.set(affine_row() + block_row(e), column + block_column(e), block[e]); });
  }
}

/// Hands an operand of `size` rows to all warps. The whole block calls this.
DELTARELAY_DEVICE void share_operand(const Block& operand, int size) {
  auto& memory = shared_memory<AffineMemory>();
  const auto put = [&](int row, const Block& block) {
    for_each_block<8>([&](int e) {
      memory.heads[block_column(e)][row + block_row(e)] = __uint_as_float(tf32_head(block[e]));
      memory.tails[block_column(e)][row + block_row(e)] = __uint_as_float(tf32_tail(block[e]));
    });
  };
  __syncthreads();
  put(affine_row(), operand);
  const int rows = static_cast<int>(blockDim.x) / kWarp * kBlock;
  DELTARELAY_NO_UNROLL
  for (int row = affine_row() + rows; row < (size + kTile - 1) / kTile * kTile; row += rows) put(row, {});
  __syncthreads();
}

/// A warp's rows of 128 columns of a matrix. The order of a sum is free, so a thread takes four neighbours of each
/// block.
struct Panel {
  static constexpr int kBlocks = kPanelColumns / kBlock;
  float4 quads[kBlocks][2];

  DELTARELAY_DEVICE static int own_column() { return lane_index() % 4 * 4; }

  /// What loads block b from a matrix whose rows are aligned vectors. A block beyond them stays as it is.
  DELTARELAY_DEVICE auto block_loader(const Matrix& matrix) {
    const float* top = matrix.data + (affine_row() + block_row(0)) * matrix.row_stride + own_column();
    return [this, top, bottom = top + 8 * matrix.row_stride, columns = matrix.columns](int b) {
      if (b * kBlock >= columns) return;
      quads[b][0] = *reinterpret_cast<const float4*>(top + b * kBlock);
      quads[b][1] = *reinterpret_cast<const float4*>(bottom + b * kBlock);
    };
  }

  DELTARELAY_DEVICE void load_vectors(const Matrix& matrix) {
    *this = {};
    for_each_block<kBlocks>(block_loader(matrix));
  }

  DELTARELAY_DEVICE void load(const Matrix& matrix) {
    if (matrix.column_stride == 1 && matrix.columns % kBlock == 0 && matrix.row_stride % 4 == 0 &&
        reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0) {
      return load_vectors(matrix);
    }
    for_each_block<2 * kBlocks>([&](int index) {
      const int i = affine_row() + block_row(index % 2 * 2);
      const int j = own_column() + index / 2 * kBlock;
      quads[index / 2][index % 2] = {matrix.get(i, j), matrix.get(i, j + 1), matrix.get(i, j + 2),
                                     matrix.get(i, j + 3)};
    });
  }

  /// Adds its product with the shared operand's rows from `first` to `size`. `used(b)` follows each of its blocks.
  template <class Used>
  DELTARELAY_DEVICE void multiply_add(Block& sum, int first, int size, Used used) {
    const auto& memory = shared_memory<AffineMemory>();
    const auto bits = [](float x) { return __float_as_uint(x); };
    const int column = block_row(0);
    const int row = first + own_column();
    DELTARELAY_UNROLL
    for (int b = 0; b < kBlocks; ++b) {
      if (b == kTileBlocks && size - first <= kTile) return;
      const auto shared = [&](const AffineMemory::Columns& columns) {
        return operand_of(*reinterpret_cast<const float4*>(&columns[column][row + b * kBlock]),
                          *reinterpret_cast<const float4*>(&columns[column + 8][row + b * kBlock]));
      };
      const Operand<float> left = operand_of(quads[b][0], quads[b][1]);
      const Operand<float> heads = shared(memory.heads);
      const Operand<float> tails = shared(memory.tails);
      for_each_block<2>([&](int half) { multiply_split(sum.x + 4 * half, left, heads, tails, half, bits, bits); });
      used(b);
    }
  }

  DELTARELAY_DEVICE static Operand<float> operand_of(float4 top, float4 bottom) {
    return {{{top.x, top.y}, {bottom.x, bottom.y}, {top.z, top.w}, {bottom.z, bottom.w}}};
  }
};

/// matrix @ operand + sum, for a square matrix. The whole block calls this.
DELTARELAY_DEVICE Block affine_map(const Matrix& matrix, const Block& operand, Block sum) {
  Panel panel;
  panel.load(matrix);
  share_operand(operand, matrix.columns);
  DELTARELAY_NO_UNROLL
  for (int first = 0; first < matrix.columns; first += kPanelColumns) {
    if (first > 0) panel.load(matrix.from_column(first));
    panel.multiply_add(sum, first, matrix.columns, [](int) {});
  }
  return sum;
}

}  // namespace deltarelay::cuda
