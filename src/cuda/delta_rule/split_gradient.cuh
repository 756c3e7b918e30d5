// The state's gradient as a sum of two operands: its rounding, and what that left out.
#pragma once

#include "cuda/device/tile.cuh"

namespace deltarelay::cuda {

/// Whether the backward recurrence multiplies some values as a sum of two operands. Where keys span few directions,
/// nothing forgets the others: dS' grows in them until its rounding to bfloat16 swamps Ke dS', and what a summary's dV
/// rounds into them stays in the state for good.
template <class E>
inline constexpr bool kSplitsGradient = kIsBfloat16<E>;

/// What rounding left out of `rounded`.
template <class E>
DELTARELAY_DEVICE void round_remainder(OperandStrip<E>& remainder, const Strip& strip, const OperandStrip<E>& rounded) {
  for_each_block([&](int b) { remainder[b] = round_to<E>(strip[b] - widen(rounded[b])); });
}

}  // namespace deltarelay::cuda
