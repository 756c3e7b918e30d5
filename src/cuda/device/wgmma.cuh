// Hopper's asynchronous products. The tests replace this header to run kernels on the host.
#pragma once

#include "cuda/device/instructions.cuh"

namespace deltarelay::cuda {

DELTARELAY_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DELTARELAY_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
DELTARELAY_DEVICE void wait_for_product_groups() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving a use of x across the instructions above.
DELTARELAY_DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DELTARELAY_DEVICE void pin(uint32_t& x) { asm volatile("" : "+r"(x)::"memory"); }

// The accumulators come first among the operands, so the numbers of the others depend on the width.
#define DELTARELAY_SUMS_4(mode, i) mode(c[i]), mode(c[(i) + 1]), mode(c[(i) + 2]), mode(c[(i) + 3])
#define DELTARELAY_SUMS_16(mode, i)                                                               \
  DELTARELAY_SUMS_4(mode, i), DELTARELAY_SUMS_4(mode, (i) + 4), DELTARELAY_SUMS_4(mode, (i) + 8), \
      DELTARELAY_SUMS_4(mode, (i) + 12)
#define DELTARELAY_SUMS_N64(mode) DELTARELAY_SUMS_16(mode, 0), DELTARELAY_SUMS_16(mode, 16)
#define DELTARELAY_SUMS_N128(mode) DELTARELAY_SUMS_N64(mode), DELTARELAY_SUMS_16(mode, 32), DELTARELAY_SUMS_16(mode, 48)
#define DELTARELAY_SUMS_N80(mode) DELTARELAY_SUMS_N64(mode), DELTARELAY_SUMS_4(mode, 32), DELTARELAY_SUMS_4(mode, 36)
#define DELTARELAY_SUMS_N192(mode) \
  DELTARELAY_SUMS_N128(mode), DELTARELAY_SUMS_16(mode, 64), DELTARELAY_SUMS_16(mode, 80)
#define DELTARELAY_SUMS_N256(mode) \
  DELTARELAY_SUMS_N192(mode), DELTARELAY_SUMS_16(mode, 96), DELTARELAY_SUMS_16(mode, 112)
#define DELTARELAY_TEN(tens)                                                                                 \
  ",%" #tens "0,%" #tens "1,%" #tens "2,%" #tens "3,%" #tens "4,%" #tens "5,%" #tens "6,%" #tens "7,%" #tens \
  "8,%" #tens "9"
#define DELTARELAY_NAMES_N64 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" DELTARELAY_TEN(1) DELTARELAY_TEN(2) ",%30,%31"
#define DELTARELAY_NAMES_N80 DELTARELAY_NAMES_N64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define DELTARELAY_NAMES_N128 DELTARELAY_NAMES_N80 DELTARELAY_TEN(4) DELTARELAY_TEN(5) ",%60,%61,%62,%63"
#define DELTARELAY_NAMES_N192 \
  DELTARELAY_NAMES_N128 ",%64,%65,%66,%67,%68,%69" DELTARELAY_TEN(7) DELTARELAY_TEN(8) ",%90,%91,%92,%93,%94,%95"
#define DELTARELAY_NAMES_N256                                 \
  DELTARELAY_NAMES_N192 ",%96,%97,%98,%99" DELTARELAY_TEN(10) \
      DELTARELAY_TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127"
// A descriptor is put together inside the instruction, or the compiler would keep each one in registers.
// Its high word says that groups of eight rows lie 1,024 bytes apart, under the 128-byte swizzle.
#define DELTARELAY_DESCRIBE(name, address, constant) \
  ".reg .b64 " name "; add.s32 low, %" #address ", %" #constant "; mov.b64 " name ", {low, 0x40000040};"
#define DELTARELAY_FORM(width, type, mode, add, setup, left, flags, ...)                                   \
  asm volatile("{.reg .b32 low;" setup "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type \
               " {" DELTARELAY_NAMES_N##width "}, " left ", b, " add ", 1, 1, " flags ";}"                 \
               : DELTARELAY_SUMS_N##width(mode)                                                            \
               : __VA_ARGS__)
#define DELTARELAY_FORMS(width, ...)                                                                             \
  if constexpr (kWidth == (width) && kBfloat16 && kAdd) DELTARELAY_FORM(width, "bf16", "+f", "1", __VA_ARGS__);  \
  if constexpr (kWidth == (width) && kBfloat16 && !kAdd) DELTARELAY_FORM(width, "bf16", "=f", "0", __VA_ARGS__); \
  if constexpr (kWidth == (width) && !kBfloat16 && kAdd) DELTARELAY_FORM(width, "f16", "+f", "1", __VA_ARGS__);  \
  if constexpr (kWidth == (width) && !kBfloat16 && !kAdd) DELTARELAY_FORM(width, "f16", "=f", "0", __VA_ARGS__)

/// What is added to a tile's address over 16 for the low word of its descriptor.
template <class Place>
inline constexpr int kDescriptorConstant = Place::kOffset / 16 + (Place::kTileStride / 16 << 16);

/// c[64 x kWidth] = a b^T over 16 places of the sum, plus c where `kAdd`, by a warpgroup.
/// An operand in shared memory is an address over 16, and a type that says: `kOffset`, the bytes from there to its
/// first element; `kTransposed`, whether the sum runs down the rows; `kTileStride`, then the bytes to its next 64
/// columns.
template <bool kBfloat16, int kWidth, bool kAdd, class PlaceB>
DELTARELAY_DEVICE void start_product(float* c, const uint32_t (&a)[4], uint32_t b) {
  static_assert(kWidth == 64 || kWidth == 128 || kWidth == 192 || kWidth == 256);
#define DELTARELAY_INPUTS \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "n"(kDescriptorConstant<PlaceB>), "n"(PlaceB::kTransposed ? 1 : 0)
  DELTARELAY_FORMS(64, DELTARELAY_DESCRIBE("b", 36, 37), "{%32,%33,%34,%35}", "%38", DELTARELAY_INPUTS);
  DELTARELAY_FORMS(128, DELTARELAY_DESCRIBE("b", 68, 69), "{%64,%65,%66,%67}", "%70", DELTARELAY_INPUTS);
  DELTARELAY_FORMS(192, DELTARELAY_DESCRIBE("b", 100, 101), "{%96,%97,%98,%99}", "%102", DELTARELAY_INPUTS);
  DELTARELAY_FORMS(256, DELTARELAY_DESCRIBE("b", 132, 133), "{%128,%129,%130,%131}", "%134", DELTARELAY_INPUTS);
#undef DELTARELAY_INPUTS
}

template <bool kBfloat16, int kWidth, bool kAdd, class PlaceA, class PlaceB>
DELTARELAY_DEVICE void start_product(float* c, uint32_t a, uint32_t b) {
  static_assert(kWidth == 64 || kWidth == 80 || kWidth == 128);
#define DELTARELAY_INPUTS                                                             \
  "r"(a), "n"(kDescriptorConstant<PlaceA>), "r"(b), "n"(kDescriptorConstant<PlaceB>), \
      "n"(PlaceA::kTransposed ? 1 : 0), "n"(PlaceB::kTransposed ? 1 : 0)
  DELTARELAY_FORMS(64, DELTARELAY_DESCRIBE("a", 32, 33) DELTARELAY_DESCRIBE("b", 34, 35), "a", "%36, %37",
                   DELTARELAY_INPUTS);
  DELTARELAY_FORMS(80, DELTARELAY_DESCRIBE("a", 40, 41) DELTARELAY_DESCRIBE("b", 42, 43), "a", "%44, %45",
                   DELTARELAY_INPUTS);
  DELTARELAY_FORMS(128, DELTARELAY_DESCRIBE("a", 64, 65) DELTARELAY_DESCRIBE("b", 66, 67), "a", "%68, %69",
                   DELTARELAY_INPUTS);
#undef DELTARELAY_INPUTS
}

#undef DELTARELAY_FORMS
#undef DELTARELAY_FORM
#undef DELTARELAY_DESCRIBE
#undef DELTARELAY_NAMES_N256
#undef DELTARELAY_NAMES_N192
#undef DELTARELAY_NAMES_N128
#undef DELTARELAY_NAMES_N80
#undef DELTARELAY_NAMES_N64
#undef DELTARELAY_TEN
#undef DELTARELAY_SUMS_N256
#undef DELTARELAY_SUMS_N192
#undef DELTARELAY_SUMS_N128
#undef DELTARELAY_SUMS_N80
#undef DELTARELAY_SUMS_N64
#undef DELTARELAY_SUMS_16
#undef DELTARELAY_SUMS_4

}  // namespace deltarelay::cuda
