// Vectors of a row with any size and stride.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/simd/window.h"
#include "cpu/strided_row.h"

namespace deltarelay::cpu::DELTARELAY_TARGET {

/// Calls `visit` with a value of the row's element type.
template <class Visit>
DELTARELAY_INLINE void with_type_of(const StridedRow& row, Visit visit) {
  with_element_type(row.dtype, row.data, [&](auto* data) { visit(std::remove_pointer_t<decltype(data)>{}); });
}

/// The lanes past the row's end hold `fill`.
template <class Element>
DELTARELAY_INLINE Vector load_columns(const StridedRow& row, std::int64_t first, float fill = 0) {
  const auto* const data = static_cast<const Element*>(row.data);
  if (row.stride == 1 && first + kLanes <= row.size) [[likely]]
    return load(data + first);
  const int count = clamp_to(row.size - first, kLanes);
  Line line;
  gather_line(line.at, data + first * row.stride, row.stride, count, 1.0F);
  for (int lane = count; lane < kLanes; ++lane) line.at[lane] = fill;
  return load(line.at);
}

template <class Element>
DELTARELAY_INLINE void store_columns(const StridedRow& row, std::int64_t first, Vector value) {
  auto* const data = static_cast<Element*>(row.data);
  if (row.stride == 1 && first + kLanes <= row.size) [[likely]]
    return store(data + first, value);
  Line line{};
  store(line.at, value);
  scatter_line(data + first * row.stride, row.stride, clamp_to(row.size - first, kLanes), line.at, 1.0F);
}

}  // namespace deltarelay::cpu::DELTARELAY_TARGET
