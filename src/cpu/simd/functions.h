// Elementary functions on vectors, accurate to a few units in the last place. NaN goes through each.
#pragma once

#include "cpu/simd/vector.h"

namespace deltarelay::cpu::DELTARELAY_TARGET {

DELTARELAY_INLINE Vector absolute(Vector x) { return bits_as<Vector>(bits_as<Words>(x) & 0x7FFFFFFFU); }

/// The sum of coefficients[i] x^i, in pairs: these functions wait on latency, and Horner's chain is twice as long.
DELTARELAY_INLINE Vector polynomial(const float (&coefficients)[6], Vector x) {
  const Vector low = multiply_add(splat(coefficients[1]), x, splat(coefficients[0]));
  const Vector middle = multiply_add(splat(coefficients[3]), x, splat(coefficients[2]));
  const Vector high = multiply_add(splat(coefficients[5]), x, splat(coefficients[4]));
  return multiply_add(multiply_add(high, x * x, middle), x * x, low);
}

/// Exactly 1 at 0, and exactly 0 below -87. Above 88 it stays at exp(88).
DELTARELAY_INLINE Vector exponential(Vector x) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  constexpr float kLog2High = 0x1.62e4p-1F;
  constexpr float kLog2Low = 0x1.7f7d1cp-20F;
  const Vector bounded = x > 88.0F ? splat(88.0F) : x;
  const Vector shifted = multiply_add(bounded, splat(0x1.715476p0F), splat(kRounder));
  const Vector exponent = shifted - kRounder;
  const Vector rest = multiply_add(exponent, splat(-kLog2Low), multiply_add(exponent, splat(-kLog2High), bounded));

  constexpr float kTaylor[] = {1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120, 1.0F / 720, 1.0F / 5040};
  const Vector series = 1.0F + multiply_add(polynomial(kTaylor, rest), rest * rest, rest);
  const auto power_of_two = bits_as<Vector>((bits_as<Words>(shifted) + 127U) << 23U);
  return x < -87.0F ? Vector{} : series * power_of_two;
}

DELTARELAY_INLINE Vector sigmoid(Vector x) {
  const Vector small = exponential(-absolute(x));
  return (x < 0.0F ? small : splat(1.0F)) / (1.0F + small);
}

DELTARELAY_INLINE Vector sigmoid_slope(Vector x) {
  const Vector small = exponential(-absolute(x));
  return small / ((1.0F + small) * (1.0F + small));
}

/// max(x, 0) + log(1 + y) with y = exp(-|x|), where log(1 + y) = 2 atanh(y / (2 + y)).
DELTARELAY_INLINE Vector softplus(Vector x) {
  const Vector small = exponential(-absolute(x));
  const Vector ratio = small / (2.0F + small);
  // The terms of atanh's series up to the 13th power; the ratio is at most 1/3.
  constexpr float kTaylor[] = {2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9, 2.0F / 11, 2.0F / 13};
  const Vector square = ratio * ratio;
  const Vector first_terms = multiply_add(ratio, splat(2.0F), x > 0.0F ? x : Vector{});
  return multiply_add(polynomial(kTaylor, square), ratio * square, first_terms);
}

}  // namespace deltarelay::cpu::DELTARELAY_TARGET
