// Consecutive elements whose type is known only at run time.
#pragma once

#include "cuda/device/numbers.cuh"

namespace deltarelay::cuda {

/// Calls `function` with the type as a constant, so that one branch serves many accesses.
template <class Function>
DELTARELAY_DEVICE void with_dtype(DType dtype, Function function) {
  if (dtype == DType::float32) return function(std::integral_constant<DType, DType::float32>{});
  if (dtype == DType::bfloat16) return function(std::integral_constant<DType, DType::bfloat16>{});
  function(std::integral_constant<DType, DType::float16>{});
}

/// The same for loads, to which the two 16-bit types are alike.
template <class Function>
DELTARELAY_DEVICE void with_size(DType dtype, Function function) {
  if (dtype == DType::float32) return function(std::integral_constant<DType, DType::float32>{});
  function(std::integral_constant<DType, DType::float16>{});
}

/// Where a store goes. The compiler would split a plain one to global memory whose branches for the types end alike.
enum class Space : uint8_t { shared, global };

/// They lie at a multiple of their size, or of 16 bytes. Loading and widening are apart so that a load can stay in
/// flight.
template <int kCount>
struct Bits {
  static_assert(kCount % 2 == 0);
  uint32_t words[kCount] = {};  ///< 16-bit elements fill the first half.

  DELTARELAY_DEVICE void load(const void* data, DType dtype, int64_t index) {
    if (dtype == DType::float32) return load_words<kCount>(static_cast<const uint32_t*>(data) + index);
    load_words<kCount / 2>(static_cast<const uint16_t*>(data) + index);
  }

  template <Space kSpace = Space::global>
  DELTARELAY_DEVICE void store(void* data, DType dtype, int64_t index) const {
    if (dtype == DType::float32) return store_words<kSpace, kCount>(static_cast<uint32_t*>(data) + index);
    store_words<kSpace, kCount / 2>(static_cast<uint16_t*>(data) + index);
  }

  DELTARELAY_DEVICE void widen(DType dtype, float (&values)[kCount]) const {
    with_dtype(dtype, [&](auto type) {
      using E = std::conditional_t<type == DType::bfloat16, Bfloat16, Float16>;
      DELTARELAY_UNROLL
      for (int i = 0; i < kCount; ++i) {
        values[i] = type == DType::float32 ? __uint_as_float(words[i]) : unpack_pair<E>(words[i / 2], i % 2);
      }
    });
  }

 private:
  template <int kWords>
  using Vector = std::conditional_t<kWords % 4 == 0, uint4, std::conditional_t<kWords % 2 == 0, uint2, uint32_t>>;

  template <int kWords>
  DELTARELAY_DEVICE void load_words(const void* source) {
    constexpr int kStep = sizeof(Vector<kWords>) / 4;
    DELTARELAY_UNROLL
    for (int i = 0; i < kWords; i += kStep) {
      const Vector<kWords> x = static_cast<const Vector<kWords>*>(source)[i / kStep];
      if constexpr (kStep == 1) words[i] = x;
      if constexpr (kStep >= 2) words[i] = x.x, words[i + 1] = x.y;
      if constexpr (kStep == 4) words[i + 2] = x.z, words[i + 3] = x.w;
    }
  }

  template <Space kSpace, int kWords>
  DELTARELAY_DEVICE void store_words(void* destination) const {
    constexpr int kStep = sizeof(Vector<kWords>) / 4;
    DELTARELAY_UNROLL
    for (int i = 0; i < kWords; i += kStep) {
      Vector<kWords>* const place = static_cast<Vector<kWords>*>(destination) + i / kStep;
      Vector<kWords> x;
      if constexpr (kStep == 1) x = words[i];
      if constexpr (kStep == 2) x = {words[i], words[i + 1]};
      if constexpr (kStep == 4) x = {words[i], words[i + 1], words[i + 2], words[i + 3]};
      if constexpr (kSpace == Space::shared) *place = x;
      if constexpr (kSpace == Space::global) __stwb(place, x);
    }
  }
};

template <int kCount>
DELTARELAY_DEVICE void load_floats(const void* data, DType dtype, int64_t index, float (&values)[kCount]) {
  Bits<kCount> bits;
  bits.load(data, dtype, index);
  bits.widen(dtype, values);
}

template <Space kSpace = Space::global, int kCount>
DELTARELAY_DEVICE void store_floats(void* data, DType dtype, int64_t index, const float (&values)[kCount]) {
  with_dtype(dtype, [&](auto type) {
    using E = std::conditional_t<type == DType::bfloat16, Bfloat16, Float16>;
    Bits<kCount> bits;
    DELTARELAY_UNROLL
    for (int i = 0; i < kCount; ++i) {
      bits.words[i] = type == DType::float32 ? __float_as_uint(values[i])
                                             : pack_pair<E>(values[2 * i % kCount], values[2 * i % kCount + 1]);
    }
    bits.template store<kSpace>(data, type, index);
  });
}

template <int kCount>
DELTARELAY_DEVICE void read_shared(const float* source, float (&values)[kCount]) {
  load_floats(source, DType::float32, 0, values);
}

template <int kCount>
DELTARELAY_DEVICE void write_shared(float* destination, const float (&values)[kCount]) {
  store_floats<Space::shared>(destination, DType::float32, 0, values);
}

/// x, as it comes back from a tensor of that type.
DELTARELAY_DEVICE float rounded_to(DType dtype, float x) {
  if (dtype == DType::float32) return x;
  return dtype == DType::bfloat16 ? to_float(from_float<Bfloat16>(x)) : to_float(from_float<Float16>(x));
}

}  // namespace deltarelay::cuda
