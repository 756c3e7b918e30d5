// Reads cu_seqlens and other indices. The functions are constexpr so that kernels on a GPU can call them too.
#pragma once

#include <cstdint>

#include "deltarelay/tensor.h"

namespace deltarelay {

/// The rows of an int32 or int64 tensor.
struct Integers {
  const void* data = nullptr;  ///< Null where the tensor is absent.
  std::int64_t stride = 0;
  bool wide = false;

  /// The element that lies `shift` elements after the start of a row.
  [[nodiscard]] constexpr std::int64_t at(std::int64_t row, std::int64_t shift = 0) const {
    const std::int64_t offset = row * stride + shift;
    return wide ? static_cast<const std::int64_t*>(data)[offset] : static_cast<const std::int32_t*>(data)[offset];
  }

  /// A boundary among so many tokens. No host has checked those on a GPU, so it is clamped.
  template <class Count>
  [[nodiscard]] constexpr Count boundary(std::int64_t index, Count tokens) const {
    const std::int64_t value = at(index);
    return value < 0 ? 0 : value > tokens ? tokens : static_cast<Count>(value);
  }
};

constexpr Integers integers_of(const TensorView& view) {
  return {view.dims < 0 ? nullptr : view.data, view.strides[0], view.dtype == DType::int64};
}

}  // namespace deltarelay
