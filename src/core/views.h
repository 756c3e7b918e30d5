#pragma once

#include <cstdint>

#include "deltarelay/tensor.h"

namespace deltarelay {

/// `memory` as a row-major tensor with the shape, type and device of `model`.
inline TensorView contiguous_like(TensorView model, void* memory) {
  model.data = memory;
  std::int64_t stride = 1;
  for (int dim = model.dims - 1; dim >= 0; --dim) {
    model.strides[dim] = stride;
    stride *= model.shape[dim] > 0 ? model.shape[dim] : 1;
  }
  return model;
}

/// The same view with another size in one dimension: a model for new memory.
inline TensorView resized(TensorView model, int dim, std::int64_t size) {
  model.shape[dim] = size;
  return model;
}

/// A contiguous view as the bytes that a communicator takes.
inline TensorView as_bytes(const TensorView& view) {
  return TensorView::contiguous(view.data, DType::uint8, view.device, {view.elements() * element_bytes(view.dtype)});
}

}  // namespace deltarelay
