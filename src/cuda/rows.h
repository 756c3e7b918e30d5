#pragma once

#include <cstddef>
#include <cstdint>

#include "deltarelay/tensor.h"

namespace deltarelay::cuda {

/// A tensor [T, heads, width] whose rows are dense and aligned to 16 bytes. The width is a multiple of 8.
struct Rows {
  void* data = nullptr;
  std::int64_t token_stride = 0;
  std::int64_t head_stride = 0;
  int tokens = 0;
  int heads = 0;
  int width = 0;
  DType dtype = DType::float32;

  [[nodiscard]] Rows some_heads(int first, int count) const {
    Rows part = *this;
    part.data = static_cast<std::byte*>(data) + first * head_stride * element_bytes(dtype);
    part.heads = count;
    return part;
  }
};

}  // namespace deltarelay::cuda
