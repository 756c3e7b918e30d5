// A gain is a power of two that keeps a float16 operand within its range, and is taken out of the float32 result again.
#pragma once

#include "cuda/device/numbers.cuh"

namespace deltarelay::cuda {

/// The other types have float32's range, and all their gains are 1.
template <class E>
inline constexpr bool kNeedsGains = std::is_same_v<E, Float16>;

/// The largest power of two that is at most |x|.
DELTARELAY_DEVICE float power_below(float x) { return __uint_as_float(__float_as_uint(x) & 0x7F800000U); }

/// Of a power of two, exactly.
DELTARELAY_DEVICE float inverse_of(float power) { return __uint_as_float(0x7F000000U - __float_as_uint(power)); }

/// Raises the bits of a float in global memory to those of the largest of a warp's sizes, which are not negative.
DELTARELAY_DEVICE void raise_peak(uint32_t& peak, float size) {
  DELTARELAY_UNROLL
  for (int lanes = 1; lanes < kWarp; lanes *= 2) size = fmaxf(size, shuffle_xor(size, lanes));
  if (lane_index() == 0 && __float_as_uint(size) > peak) atomicMax(&peak, __float_as_uint(size));
}

}  // namespace deltarelay::cuda
