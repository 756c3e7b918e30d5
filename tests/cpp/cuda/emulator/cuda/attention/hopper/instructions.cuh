// Stands in for src/cuda/attention/hopper/instructions.cuh.
#pragma once

#include "cuda/device/hopper_instructions.cuh"

namespace deltarelay::cuda::attention {

inline void signal_warpgroup(int barrier) { emulator::signal_handover(barrier); }
inline void await_warpgroup(int barrier) { emulator::await_handover(barrier); }

inline int draw_number(int* counter) { return (*counter)++; }

inline void add_floats_async(float* destination, const float* source, int bytes) {
  check_bulk(source, destination, bytes);
  emulator::defer(emulator::Queue::stores, [=] {
    for (int index = 0; index < bytes / 4; ++index) destination[index] += source[index];
  });
}

/// `product` is that of the first 64 columns. The next lie 64 rows down, or in a transposed operand one tile stride on.
inline void start_products(WarpgroupProduct product, int width, int tile_stride) {
  for (int column = 0; column < width; column += 64) {
    start_product(product);
    product.c += 32;
    product.b += (product.transpose_b ? tile_stride : 64 * 128) / 16;
  }
}

template <bool kBfloat16, int kWidth, bool kAdd, class PlaceB>
void start_wide_product(float* c, const uint32_t (&a)[4], uint32_t b) {
  start_products({c, a, 0, b + PlaceB::kOffset / 16, kBfloat16, kAdd, false, PlaceB::kTransposed}, kWidth,
                 PlaceB::kTileStride);
}

template <bool kBfloat16, int kWidth, bool kAdd, class PlaceA, class PlaceB>
void start_wide_product(float* c, uint32_t a, uint32_t b) {
  start_products({c, nullptr, a + PlaceA::kOffset / 16, b + PlaceB::kOffset / 16, kBfloat16, kAdd, PlaceA::kTransposed,
                  PlaceB::kTransposed},
                 kWidth, PlaceB::kTileStride);
}

}  // namespace deltarelay::cuda::attention
