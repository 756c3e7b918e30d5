// The vector type of the instruction set that this translation unit is compiled for.
// Code that uses it is compiled once for each set and lives in that set's namespace, so the linker never mixes two
// sets. cpu/instruction_sets.cmake names the set.
#pragma once

#include <cstdint>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if !defined(DELTARELAY_TARGET) || !defined(DELTARELAY_LANES)
#error "Define DELTARELAY_TARGET and DELTARELAY_LANES, as src/cpu/CMakeLists.txt does for its table_sources"
#endif

#define DELTARELAY_INLINE inline __attribute__((always_inline))
#define DELTARELAY_UNROLL _Pragma("GCC unroll 16")

namespace deltarelay::cpu::DELTARELAY_TARGET {

inline constexpr int kLanes = DELTARELAY_LANES;
#if defined(__aarch64__) || defined(__AVX512F__)
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = 16;
#endif

using Vector = float __attribute__((vector_size(4 * kLanes)));
using Integers = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Quad = float __attribute__((vector_size(16)));

// Clang ignores a lowered alignment in an alias declaration, but honours it in a typedef.
typedef float UnalignedVector __attribute__((vector_size(4 * kLanes), aligned(4)));  // NOLINT(modernize-use-using)
typedef float UnalignedQuad __attribute__((vector_size(16), aligned(4)));            // NOLINT(modernize-use-using)

template <class To, class From>
DELTARELAY_INLINE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

DELTARELAY_INLINE Vector load(const float* source) { return *reinterpret_cast<const UnalignedVector*>(source); }

DELTARELAY_INLINE void store(float* destination, Vector value) {
  *reinterpret_cast<UnalignedVector*>(destination) = value;
}

DELTARELAY_INLINE void store_quad(float* destination, Quad value) {
  *reinterpret_cast<UnalignedQuad*>(destination) = value;
}

DELTARELAY_INLINE Vector splat(float value) { return value - Vector{}; }

/// a * b + c. The compiler fuses nothing by itself, so a value's bits do not depend on the loop that computes it.
DELTARELAY_INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
#if DELTARELAY_LANES == 16 && defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif DELTARELAY_LANES == 8 && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif DELTARELAY_LANES == 4 && defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

/// c - a * b
DELTARELAY_INLINE Vector multiply_subtract(Vector a, Vector b, Vector c) {
#if DELTARELAY_LANES == 16 && defined(__AVX512F__)
  return _mm512_fnmadd_ps(a, b, c);
#elif DELTARELAY_LANES == 8 && defined(__FMA__)
  return _mm256_fnmadd_ps(a, b, c);
#elif DELTARELAY_LANES == 4 && defined(__aarch64__)
  return vfmsq_f32(c, a, b);
#else
  return c - a * b;
#endif
}

/// Lane i of the result is lane `Pattern::source(i)` of a followed by b.
template <class Pattern, int... Lane>
DELTARELAY_INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, Lane...> /*lanes*/) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pattern::source(Lane)...);
#else
  return __builtin_shuffle(a, b, Integers{Pattern::source(Lane)...});
#endif
}

template <class Pattern>
DELTARELAY_INLINE Vector shuffle(Vector a, Vector b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanes>{});
}

/// Within each group of four lanes, alternates the first (Half = 0) or last two lanes of a and b.
template <int Half>
struct Interleave {
  static constexpr int source(int lane) { return lane / 4 * 4 + 2 * Half + lane % 4 / 2 + lane % 2 * kLanes; }
};

/// Alternates the even (Half = 0) or odd blocks of `Width` lanes of a and b.
template <int Width, int Half>
struct AlternateBlocks {
  static constexpr int source(int lane) {
    return lane / (2 * Width) * 2 * Width + Half * Width + lane % Width + lane / Width % 2 * kLanes;
  }
};

template <int Width>
DELTARELAY_INLINE void transpose_blocks(Vector (&rows)[kLanes]) {
  if constexpr (Width < kLanes) {
    DELTARELAY_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      if ((row & Width) != 0) continue;
      const Vector upper = rows[row];
      rows[row] = shuffle<AlternateBlocks<Width, 0>>(upper, rows[row + Width]);
      rows[row + Width] = shuffle<AlternateBlocks<Width, 1>>(upper, rows[row + Width]);
    }
    transpose_blocks<2 * Width>(rows);
  }
}

DELTARELAY_INLINE void transpose_lanes(Vector (&rows)[kLanes]) {
  DELTARELAY_UNROLL
  for (int row = 0; row < kLanes; row += 4) {
    const Vector even_low = shuffle<Interleave<0>>(rows[row], rows[row + 2]);
    const Vector even_high = shuffle<Interleave<1>>(rows[row], rows[row + 2]);
    const Vector odd_low = shuffle<Interleave<0>>(rows[row + 1], rows[row + 3]);
    const Vector odd_high = shuffle<Interleave<1>>(rows[row + 1], rows[row + 3]);
    rows[row] = shuffle<Interleave<0>>(even_low, odd_low);
    rows[row + 1] = shuffle<Interleave<1>>(even_low, odd_low);
    rows[row + 2] = shuffle<Interleave<0>>(even_high, odd_high);
    rows[row + 3] = shuffle<Interleave<1>>(even_high, odd_high);
  }
  transpose_blocks<4>(rows);
}

/// The sum of the lanes of each of four vectors.
DELTARELAY_INLINE Quad sum_lanes(const Vector (&vectors)[4]) {
  const auto fold = [](Vector a, Vector b) { return shuffle<Interleave<0>>(a, b) + shuffle<Interleave<1>>(a, b); };
  Vector sums = fold(fold(vectors[0], vectors[2]), fold(vectors[1], vectors[3]));
  if constexpr (kLanes > 8) sums += shuffle<AlternateBlocks<kLanes / 2, 1>>(sums, sums);
  if constexpr (kLanes > 4) sums += shuffle<AlternateBlocks<kLanes == 4 ? 2 : 4, 1>>(sums, sums);
  return Quad{sums[0], sums[1], sums[2], sums[3]};
}

DELTARELAY_INLINE float sum_lanes(Vector vector) {
  const Vector vectors[4] = {vector};
  return sum_lanes(vectors)[0];
}

}  // namespace deltarelay::cpu::DELTARELAY_TARGET
