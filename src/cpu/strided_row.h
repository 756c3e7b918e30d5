#pragma once

#include <cstddef>
#include <cstdint>

#include "deltarelay/tensor.h"
#include "interface/row_offsets.h"

namespace deltarelay::cpu {

/// One row of a tensor [..., columns] of a float type.
struct StridedRow {
  void* data;
  DType dtype;
  std::int64_t size;
  std::int64_t stride;

  static StridedRow of(const TensorView& view, std::int64_t offset = 0) {
    return {static_cast<std::byte*>(view.data) + offset * element_bytes(view.dtype), view.dtype, column_count(view),
            column_stride(view)};
  }
};

}  // namespace deltarelay::cpu
