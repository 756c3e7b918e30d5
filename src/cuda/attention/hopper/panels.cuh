// Matrices of whole tiles in shared memory: their loads, and a warpgroup's products with them.
#pragma once

#include <utility>

#include "cuda/attention/arguments.h"
#include "cuda/attention/hopper/instructions.cuh"
#include "cuda/device/product_groups.cuh"
#include "cuda/device/tile.cuh"

namespace deltarelay::cuda::attention::hopper {

/// `kRows` tokens of one head. The tiles of each 64 columns lie one below the other.
template <class E, int kRows, int kColumns>
struct Panel {
  Tile<E> tiles[kColumns / kTile][kRows / kTile];

  /// The map's last dimension steps by tokens too, and selects the band. So the copy engine takes the rows before a
  /// band for out of bounds and fills them with zeros, as it does with columns past the head size.
  DELTARELAY_DEVICE void load(const TensorMap& map, int band_begin, int first_row, int head, PhaseBarrier& barrier) {
    DELTARELAY_UNROLL
    for (int row = 0; row < kRows / kTile; ++row) {
      DELTARELAY_UNROLL
      for (int column = 0; column < kColumns / kTile; ++column) {
        load_tile_async(&tiles[column][row], map, {column * kTile, first_row + row * kTile, head, band_begin}, barrier);
      }
    }
  }

  [[nodiscard]] DELTARELAY_DEVICE uint32_t address_over_16(int tile_row = 0) const {
    return shared_address(&tiles[0][tile_row]) / 16;
  }
};

inline TensorMap map_of(const Rows& rows) {
  if (rows.tokens == 0) return {};
  const auto size = [](int count) { return static_cast<uint64_t>(count); };
  const auto token_bytes = static_cast<uint64_t>(2 * rows.token_stride);
  return make_tensor_map({.data = rows.data,
                          .dtype = rows.dtype,
                          .shape = {size(rows.width), size(rows.tokens), size(rows.heads), size(rows.tokens)},
                          .stride_bytes = {token_bytes, static_cast<uint64_t>(2 * rows.head_stride), token_bytes}});
}

inline constexpr int kTileRowBytes = 2 * kTile;

/// Step `kStep` of a sum along the rows of a panel that has `kRows` of them.
template <int kRows, int kStep>
struct AlongRows {
  static constexpr bool kTransposed = false;
  static constexpr int kTileStride = 16;  // Not used, and by convention 1 in a descriptor.
  static constexpr int kOffset = kStep / kTileBlocks * kRows * kTileRowBytes + kStep % kTileBlocks * 2 * kBlock;
};

/// Step `kStep` of a sum down the columns from `kColumn` on.
template <int kRows, int kStep, int kColumn>
struct DownColumns {
  static constexpr bool kTransposed = true;
  static constexpr int kTileStride = kRows * kTileRowBytes;
  static constexpr int kOffset = kColumn / kTile * kTileStride + kStep * kBlock * kTileRowBytes;
};

/// Calls `visit(step)` with each step below `kSteps` as a constant.
template <int kSteps, class Visitor>
DELTARELAY_DEVICE void for_each_step(Visitor visit) {
  if constexpr (kSteps > 0) {
    for_each_step<kSteps - 1>(visit);
    visit(std::integral_constant<int, kSteps - 1>{});
  }
}

/// A warpgroup's 64 rows of the block's own panel, as the left side of products. They stay in shared memory: the
/// assembler of CUDA 13.0 can overwrite operands that a loop keeps in registers with those of a later product.
template <class E, int kColumns>
class OwnRows {
 public:
  DELTARELAY_DEVICE OwnRows(const Panel<E, kTileRows, kColumns>& panel, int warp)
      : address_(panel.address_over_16(warp / 4)) {}

  /// Starts pairs = these rows times right^T, as one group.
  template <int kRows>
  DELTARELAY_DEVICE void start_pairs(Block (&pairs)[kRows / kBlock], const Panel<E, kRows, kColumns>& right) const {
    const uint32_t address = right.address_over_16();
    for_each_step<kColumns / kBlock>([&](auto step) {
      constexpr int kStep = decltype(step)::value;
      start_product<kIsBfloat16<E>, kRows, kStep != 0, AlongRows<kTileRows, kStep>, AlongRows<kRows, kStep>>(
          reinterpret_cast<float*>(pairs), address_, address);
    });
    commit_products();
  }

 private:
  uint32_t address_;
};

/// Starts result += left right, as one group.
template <class E, int kRows, int kColumns>
DELTARELAY_DEVICE void start_sum(Block (&result)[kColumns / kBlock], const Operand<E> (&left)[kRows / kBlock],
                                 const Panel<E, kRows, kColumns>& right) {
  constexpr int kWidest = 128;
  constexpr int kParts = (kColumns + kWidest - 1) / kWidest;
  const uint32_t address = right.address_over_16();
  for_each_step<kRows / kBlock * kParts>([&](auto index) {
    constexpr int kStep = decltype(index)::value / kParts;
    constexpr int kColumn = decltype(index)::value % kParts * kWidest;
    constexpr int kWidth = kColumns - kColumn < kWidest ? kColumns - kColumn : kWidest;
    start_product<kIsBfloat16<E>, kWidth, true, DownColumns<kRows, kStep, kColumn>>(
        reinterpret_cast<float*>(result) + kColumn / 2, left[kStep].pair, address);
  });
  commit_products();
}

/// Starts result = left^T right, over the `strip`-th 64 columns of `right`, as one group.
template <class E, int kRows, int kColumns>
DELTARELAY_DEVICE void start_transposed(Strip& result, const Panel<E, kRows, kTile>& left,
                                        const Panel<E, kRows, kColumns>& right, int strip) {
  const uint32_t left_address = left.address_over_16();
  const uint32_t right_address = right.address_over_16() + strip * (kRows * kTileRowBytes / 16);
  for_each_step<kRows / kBlock>([&](auto step) {
    using Place = DownColumns<kRows, decltype(step)::value, 0>;
    start_product<kIsBfloat16<E>, kTile, decltype(step)::value != 0, Place, Place>(reinterpret_cast<float*>(result),
                                                                                   left_address, right_address);
  });
  commit_products();
}

}  // namespace deltarelay::cuda::attention::hopper
