// Vectors to and from the three float types in memory. Narrowing rounds to the nearest, ties to even.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cpu/simd/vector.h"
#include "deltarelay/tensor.h"

namespace deltarelay::cpu::DELTARELAY_TARGET {

enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

/// Calls `visit` with `data` as a pointer to elements of that type, which are const if `data` is.
template <class Data, class Visit>
DELTARELAY_INLINE void with_element_type(DType dtype, Data* data, Visit visit) {
  constexpr bool kConst = std::is_const_v<Data>;
  if (dtype == DType::float32) {
    visit(reinterpret_cast<std::conditional_t<kConst, const float, float>*>(data));
  } else if (dtype == DType::bfloat16) {
    visit(reinterpret_cast<std::conditional_t<kConst, const BFloat16, BFloat16>*>(data));
  } else {
    visit(reinterpret_cast<std::conditional_t<kConst, const Float16, Float16>*>(data));
  }
}

using HalfWords = std::uint16_t __attribute__((vector_size(2 * kLanes)));

// GCC splits the generic forms of these two into half-width pieces.
DELTARELAY_INLINE Words load_half_words(const void* source) {
  HalfWords halves;
  std::memcpy(&halves, source, sizeof halves);
#if DELTARELAY_LANES == 16 && defined(__AVX512F__)
  return bits_as<Words>(_mm512_maskz_cvtepu16_epi32(0xFFFF, bits_as<__m256i>(halves)));
#elif DELTARELAY_LANES == 8 && defined(__AVX2__)
  return bits_as<Words>(_mm256_cvtepu16_epi32(bits_as<__m128i>(halves)));
#else
  return __builtin_convertvector(halves, Words);
#endif
}

/// Each word is below 2^16.
DELTARELAY_INLINE void store_half_words(void* destination, Words words) {
#if DELTARELAY_LANES == 8 && defined(__AVX2__)
  const auto wide = bits_as<__m256i>(words);
  const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
#else
  const auto halves = __builtin_convertvector(words, HalfWords);
#endif
  std::memcpy(destination, &halves, sizeof halves);
}

DELTARELAY_INLINE Vector load(const BFloat16* source) { return bits_as<Vector>(load_half_words(source) << 16U); }

DELTARELAY_INLINE void store(BFloat16* destination, Vector value) {
  const auto bits = bits_as<Words>(value);
  const Words rounded = (bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U;
  const Integers is_number = value == value;  // NOLINT(misc-redundant-expression)
  store_half_words(destination, is_number ? rounded : Words{} + 0x7FC0U);
}

DELTARELAY_INLINE Vector load(const Float16* source) {
#if DELTARELAY_LANES == 16 && defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source)));
#elif DELTARELAY_LANES == 8 && defined(__F16C__)
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
#else
  const Words bits = load_half_words(source);
  const auto magnitude = bits_as<Integers>(bits & 0x7FFFU);
  const Integers normal = (magnitude << 13) + ((127 - 15) << 23);
  const auto subnormal = bits_as<Integers>(__builtin_convertvector(magnitude, Vector) * 0x1p-24F);
  const Integers finite = magnitude < 0x0400 ? subnormal : normal;
  const Integers widened = magnitude < 0x7C00 ? finite : normal | 0x7F800000;
  return bits_as<Vector>(bits_as<Words>(widened) | ((bits & 0x8000U) << 16U));
#endif
}

DELTARELAY_INLINE void store(Float16* destination, Vector value) {
#if DELTARELAY_LANES == 16 && defined(__AVX512F__)
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(destination),
                      _mm512_maskz_cvtps_ph(0xFFFF, value, _MM_FROUND_TO_NEAREST_INT));
#elif DELTARELAY_LANES == 8 && defined(__F16C__)
  _mm_storeu_si128(reinterpret_cast<__m128i*>(destination), _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words bits = bits_as<Words>(value) & 0x7FFFFFFFU;
  const auto magnitude = bits_as<Vector>(bits);
  const Words normal = (bits - ((127U - 15U) << 23U) + 0xFFFU + ((bits >> 13U) & 1U)) >> 13U;
  // The last place of 0.5 is float16's smallest step, so this addition does the rounding.
  const Words subnormal = bits_as<Words>(magnitude + 0.5F) - bits_as<std::uint32_t>(0.5F);
  const Words finite = magnitude < 0x1p-14F ? subnormal : normal;
  const Words special = magnitude >= 0x1p16F ? Words{} + 0x7C00U : Words{} + 0x7E00U;
  const Words sign = (bits_as<Words>(value) >> 16U) & 0x8000U;
  store_half_words(destination, (magnitude < 0x1p16F ? finite : special) | sign);
#endif
}

}  // namespace deltarelay::cpu::DELTARELAY_TARGET
