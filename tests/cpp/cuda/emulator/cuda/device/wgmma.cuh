// Stands in for src/cuda/device/wgmma.cuh.
#pragma once

#include "cuda/device/instructions.cuh"

namespace deltarelay::cuda {

inline void begin_products() {}
inline void commit_products() { emulator::commit(emulator::Queue::products); }

template <int kPending>
void wait_for_product_groups() {
  emulator::complete(emulator::Queue::products, kPending);
}

inline void pin(float& /*x*/) {}
inline void pin(uint32_t& /*x*/) {}

struct WarpgroupProduct {
  float* c;
  const uint32_t* registers;  ///< Operand a, or null where it is in shared memory.
  uint32_t a;
  uint32_t b;
  bool bfloat16;
  bool add;
  bool transpose_a;
  bool transpose_b;
  int width = 64;  ///< At most 64.
};

void start_product(const WarpgroupProduct& product);

/// `product` is that of the first 64 columns. The next lie 64 rows down, or in a transposed operand one tile stride on.
inline void start_products(WarpgroupProduct product, int width, int tile_stride) {
  for (int column = 0; column < width; column += 64) {
    product.width = std::min(width - column, 64);
    start_product(product);
    product.c += 32;
    product.b += (product.transpose_b ? tile_stride : 64 * 128) / 16;
  }
}

template <bool kBfloat16, int kWidth, bool kAdd, class PlaceB>
void start_product(float* c, const uint32_t (&a)[4], uint32_t b) {
  start_products({c, a, 0, b + PlaceB::kOffset / 16, kBfloat16, kAdd, false, PlaceB::kTransposed}, kWidth,
                 PlaceB::kTileStride);
}

template <bool kBfloat16, int kWidth, bool kAdd, class PlaceA, class PlaceB>
void start_product(float* c, uint32_t a, uint32_t b) {
  start_products({c, nullptr, a + PlaceA::kOffset / 16, b + PlaceB::kOffset / 16, kBfloat16, kAdd, PlaceA::kTransposed,
                  PlaceB::kTransposed},
                 kWidth, PlaceB::kTileStride);
}

}  // namespace deltarelay::cuda
