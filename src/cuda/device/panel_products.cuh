// A warpgroup's products with panels: matrices in shared memory, in strips of 64 columns that are swizzled as a `Tile`
// is.
#pragma once

#include <type_traits>

#include "cuda/device/product_groups.cuh"
#include "cuda/device/tile.cuh"

namespace deltarelay::cuda {

/// An address over 16. In a pair, its high bits would name the block, and spoil the next field of a descriptor.
DELTARELAY_DEVICE uint32_t descriptor_address(const void* operand) { return shared_address(operand) % (1U << 18) / 16; }

inline constexpr int kTileRowBytes = 2 * kTile;

/// Step `kStep` of a sum along the rows of a panel that has `kRows` of them.
template <int kRows, int kStep>
struct AlongRows {
  static constexpr bool kTransposed = false;
  static constexpr int kTileStride = 16;  // Not used, and by convention 1 in a descriptor.
  static constexpr int kOffset = kStep / kTileBlocks * kRows * kTileRowBytes + kStep % kTileBlocks * 2 * kBlock;
};

/// Step `kStep` of a sum down its columns.
template <int kRows, int kStep>
struct DownColumns {
  static constexpr bool kTransposed = true;
  static constexpr int kTileStride = kRows * kTileRowBytes;
  static constexpr int kOffset = kStep * kBlock * kTileRowBytes;
};

/// Calls `visit(step)` with each step below `kSteps` as a constant.
template <int kSteps, class Visitor>
DELTARELAY_DEVICE void for_each_step(Visitor visit) {
  if constexpr (kSteps > 0) {
    for_each_step<kSteps - 1>(visit);
    visit(std::integral_constant<int, kSteps - 1>{});
  }
}

/// Starts pairs = left right^T over `kSteps` steps, plus pairs where `kAdd`. The arguments are addresses over 16, in
/// panels of `kLeftRows` rows and of as many as there are columns of pairs.
template <class E, int kSteps, int kLeftRows, bool kAdd, int kBlocks>
DELTARELAY_DEVICE void start_steps(Block (&pairs)[kBlocks], uint32_t left, uint32_t right) {
  constexpr int kRows = kBlocks * kBlock;
  for_each_step<kSteps>([&](auto step) {
    constexpr int kStep = decltype(step)::value;
    start_product<kIsBfloat16<E>, kRows, kAdd || kStep != 0, AlongRows<kLeftRows, kStep>, AlongRows<kRows, kStep>>(
        reinterpret_cast<float*>(pairs), left, right);
  });
}

/// The same with the left side in registers, which spares shared memory a third to half of the product's reads.
template <class E, int kSteps>
DELTARELAY_DEVICE void start_steps(Strip& pairs, const Operand<E> (&left)[kSteps], uint32_t right) {
  for_each_step<kSteps>([&](auto step) {
    constexpr int kStep = decltype(step)::value;
    start_product<kIsBfloat16<E>, kTile, kStep != 0, AlongRows<kTile, kStep>>(reinterpret_cast<float*>(pairs),
                                                                              left[kStep].pair, right);
  });
}

}  // namespace deltarelay::cuda
