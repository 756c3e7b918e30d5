// The sm_90a instructions that CUDA C++ has no name for. The tests replace this header to run kernels on the host.
#pragma once

#include "cuda/device/instructions.cuh"
#include "cuda/runtime.h"

namespace deltarelay::cuda {

/// How many lanes arrive for a warp; see arrivals.cuh.
static __constant__ int arriving_lanes = 1;

/// Null on failure, which the copy to it then reports.
static inline void* address_of_arriving_lanes() {
  void* address = nullptr;
  cudaGetSymbolAddress(&address, arriving_lanes);
  return address;
}

/// An mbarrier: a phase ends when its threads have arrived and the bytes that they announced have landed.
struct alignas(8) PhaseBarrier {
  uint64_t state;

  DELTARELAY_DEVICE void initialize(int threads) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(threads) : "memory");
  }
  DELTARELAY_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DELTARELAY_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  /// Waits for the end of phase number `phase`, which is the current one or the one before. Phase -1 has ended.
  DELTARELAY_DEVICE void wait(int phase) {
    // Without a time limit of its own (in nanoseconds) a try returns so soon that waiting warps crowd out working ones.
    int ended = 0;
    for ([[maybe_unused]] int tries = 0; ended == 0; ++tries) {
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2, 1000000; selp.s32 %0, 1, 0, p;}"
          : "=r"(ended)
          : "r"(shared_address(this)), "r"(phase & 1)
          : "memory");
#ifdef DELTARELAY_BOUNDED_WAITS
      if (tries > 1 << 10) return;
#endif
    }
  }
};

/// True in one lane of a whole warp, the same each time. After any other test the assembler wraps a loop over the lanes
/// around each instruction of the copy engine.
DELTARELAY_DEVICE bool is_elected() {
  int elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.s32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

/// In a kernel whose grid `overlaps`, until the kernel before has ended and its results can be read.
DELTARELAY_DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

/// Orders this thread's accesses to shared memory before those of the copy engine and the tensor cores.
DELTARELAY_DEVICE void fence_shared_for_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DELTARELAY_DEVICE void fence_all_for_async() { asm volatile("fence.proxy.async;" ::: "memory"); }

struct TileCoordinates {
  int column;
  int row;
  int head;
  int batch;
};

DELTARELAY_DEVICE void load_tile_async(void* tile, const TensorMap& map, TileCoordinates at, PhaseBarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2,%3,%4,%5}], [%6];" ::
          "r"(shared_address(tile)),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(shared_address(&barrier))
      : "memory");
}

DELTARELAY_DEVICE void prefetch_tile(const TensorMap& map, TileCoordinates at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1,%2,%3,%4}];" ::"l"(&map), "r"(at.column),
               "r"(at.row), "r"(at.head), "r"(at.batch));
}

DELTARELAY_DEVICE void store_tile_async(const TensorMap& map, TileCoordinates at, const void* tile) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2,%3,%4,%5}], [%0];" ::"r"(shared_address(tile)),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch)
      : "memory");
}

DELTARELAY_DEVICE void add_tile_async(const TensorMap& map, TileCoordinates at, const void* tile) {
  asm volatile("cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group [%1, {%2,%3,%4,%5}], [%0];" ::"r"(
                   shared_address(tile)),
               "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch)
               : "memory");
}

DELTARELAY_DEVICE void load_bytes_async(void* destination, const void* source, int bytes, PhaseBarrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(destination)),
               "l"(source), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}

DELTARELAY_DEVICE void store_bytes_async(void* destination, const void* source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(destination),
               "r"(shared_address(source)), "r"(bytes)
               : "memory");
}

DELTARELAY_DEVICE void prefetch_bytes(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}

DELTARELAY_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Until this thread's groups of stores, but for the last `kPending`, have read their shared memory.
template <int kPending = 0>
DELTARELAY_DEVICE void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

DELTARELAY_DEVICE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

/// Adds eight 16-bit elements to memory, without waiting.
template <bool kBfloat16>
DELTARELAY_DEVICE void add_vector(void* destination, uint4 x) {
  if constexpr (kBfloat16) {
    asm volatile("red.global.add.noftz.v4.bf16x2 [%0], {%1,%2,%3,%4};" ::"l"(destination), "r"(x.x), "r"(x.y), "r"(x.z),
                 "r"(x.w)
                 : "memory");
  } else {
    asm volatile("red.global.add.noftz.v4.f16x2 [%0], {%1,%2,%3,%4};" ::"l"(destination), "r"(x.x), "r"(x.y), "r"(x.z),
                 "r"(x.w)
                 : "memory");
  }
}

DELTARELAY_DEVICE void publish(int* counter, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

/// Until another block has published at least `value`.
DELTARELAY_DEVICE void wait_for_counter(const int* counter, int value) {
  for ([[maybe_unused]] int tries = 0;; ++tries) {
    int seen;
    asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    if (seen >= value) return __threadfence();
#ifdef DELTARELAY_BOUNDED_WAITS
    if (tries > 1 << 16) return;
#endif
  }
}

/// Two products side by side.
DELTARELAY_DEVICE uint32_t multiply_bfloat16(uint32_t a, uint32_t b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

/// The reverse of `load_matrices`.
template <bool kTranspose>
DELTARELAY_DEVICE void store_matrices(void* row, const uint32_t (&r)[4]) {
  if constexpr (kTranspose) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0,%1,%2,%3};" ::"r"(r[0]), "r"(r[1]),
                 "r"(r[2]), "r"(r[3]), "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0,%1,%2,%3};" ::"r"(r[0]), "r"(r[1]), "r"(r[2]),
                 "r"(r[3]), "r"(shared_address(row))
                 : "memory");
  }
}

template <int kRegisters>
DELTARELAY_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DELTARELAY_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

DELTARELAY_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DELTARELAY_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
DELTARELAY_DEVICE void wait_for_product_groups() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving a use of x across the instructions above.
DELTARELAY_DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DELTARELAY_DEVICE void pin(uint32_t& x) { asm volatile("" : "+r"(x)::"memory"); }

// A descriptor names 16 places of the sum in a swizzled tile: its address over 16, and 1,024 bytes from one group of
// eight rows to the next. It is put together inside the instruction, or the compiler would keep each one in registers.
#define DELTARELAY_DESCRIPTOR(name, tile, offset) \
  ".reg .b64 " name "; add.s32 low, " tile ", " offset " + 0x400000; mov.b64 " name ", {low, 0x40000040};"
#define DELTARELAY_EIGHT(mode, i)                                                                             \
  mode(c[i]), mode(c[i + 1]), mode(c[i + 2]), mode(c[i + 3]), mode(c[i + 4]), mode(c[i + 5]), mode(c[i + 6]), \
      mode(c[i + 7])
#define DELTARELAY_WGMMA(type, mode, descriptors, operands, ...)                                                  \
  asm volatile("{.reg .pred p; .reg .b32 low; setp.ne.s32 p, %32, 0;" descriptors                                 \
               "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                                        \
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25," \
               "%26,%27,%28,%29,%30,%31}, " operands ";}"                                                         \
               : DELTARELAY_EIGHT(mode, 0), DELTARELAY_EIGHT(mode, 8), DELTARELAY_EIGHT(mode, 16),                \
                 DELTARELAY_EIGHT(mode, 24)                                                                       \
               : "n"(kAdd ? 1 : 0), __VA_ARGS__)
#define DELTARELAY_WGMMA_FORMS(...)                                              \
  if constexpr (kBfloat16 && kAdd) DELTARELAY_WGMMA("bf16", "+f", __VA_ARGS__);  \
  if constexpr (kBfloat16 && !kAdd) DELTARELAY_WGMMA("bf16", "=f", __VA_ARGS__); \
  if constexpr (!kBfloat16 && kAdd) DELTARELAY_WGMMA("f16", "+f", __VA_ARGS__);  \
  if constexpr (!kBfloat16 && !kAdd) DELTARELAY_WGMMA("f16", "=f", __VA_ARGS__)

/// c[64x64] = a b^T over places 16 `kStep` on of the sum, plus c where `kAdd`, by a warpgroup. A tile is given by its
/// address over 16; a transposed one has the sum down its rows.
template <bool kBfloat16, bool kAdd, int kStep, bool kTransposeB>
DELTARELAY_DEVICE void start_product(float* c, const uint32_t (&a)[4], uint32_t b) {
  DELTARELAY_WGMMA_FORMS(DELTARELAY_DESCRIPTOR("b", "%37", "%38"), "{%33,%34,%35,%36}, b, p, 1, 1, %39", "r"(a[0]),
                         "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "n"(kStep * (kTransposeB ? 128 : 2)),
                         "n"(kTransposeB ? 1 : 0));
}

template <bool kBfloat16, bool kAdd, int kStep, bool kTransposeA, bool kTransposeB>
DELTARELAY_DEVICE void start_product(float* c, uint32_t a, uint32_t b) {
  DELTARELAY_WGMMA_FORMS(DELTARELAY_DESCRIPTOR("a", "%33", "%34") DELTARELAY_DESCRIPTOR("b", "%35", "%36"),
                         "a, b, p, 1, 1, %37, %38", "r"(a), "n"(kStep * (kTransposeA ? 128 : 2)), "r"(b),
                         "n"(kStep * (kTransposeB ? 128 : 2)), "n"(kTransposeA ? 1 : 0), "n"(kTransposeB ? 1 : 0));
}

#undef DELTARELAY_DESCRIPTOR
#undef DELTARELAY_WGMMA_FORMS
#undef DELTARELAY_WGMMA
#undef DELTARELAY_EIGHT

}  // namespace deltarelay::cuda
