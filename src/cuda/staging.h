// Gives kernels `Rows` of any tensor. One that has none passes through a copy, whose rows are padded with zeros.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "core/arena.h"
#include "cuda/backend.h"
#include "cuda/rows.h"

namespace deltarelay::cuda {

class Staging {
 public:
  static constexpr int kWidthStep = 8;

  /// Without an execution it only takes the memory.
  Staging(Arena& arena, const Execution* execution) : arena_(arena), execution_(execution) {}

  Rows input(const TensorView& view) { return stage(view, true, false); }
  Rows output(const TensorView& view, bool accumulate) { return stage(view, accumulate, true); }

  /// Writes the outputs back.
  void finish() const {
    for (const auto& [view, copy] : outputs_) tensor_kernels().copy(view, copy, *execution_);
  }

 private:
  static bool has_aligned_rows(const TensorView& view) {
    constexpr int kVectorBytes = 16;
    constexpr std::int64_t kMaxStride = std::int64_t{1} << 38;
    const auto is_aligned = [&](int dim) {
      const std::int64_t stride = view.strides[dim];
      return view.shape[dim] == 1 ||
             (stride > 0 && stride < kMaxStride && stride * element_bytes(view.dtype) % kVectorBytes == 0);
    };
    return view.shape[2] % kWidthStep == 0 && view.strides[2] == 1 && is_aligned(0) && is_aligned(1) &&
           reinterpret_cast<std::uintptr_t>(view.data) % kVectorBytes == 0;
  }

  static Rows rows_of(const TensorView& view) {
    const auto stride = [&](int dim) { return view.shape[dim] == 1 ? view.shape[2] : view.strides[dim]; };
    return {view.data,
            stride(0),
            stride(1),
            static_cast<int>(view.shape[0]),
            static_cast<int>(view.shape[1]),
            static_cast<int>(view.shape[2]),
            view.dtype};
  }

  Rows stage(const TensorView& view, bool read, bool written) {
    if (view.elements() == 0 || has_aligned_rows(view)) return rows_of(view);
    const std::int64_t width = (view.shape[2] + kWidthStep - 1) / kWidthStep * kWidthStep;
    const TensorView padded = arena_.take_tensor(view.dtype, view.device, {view.shape[0], view.shape[1], width});
    if (execution_ == nullptr) return rows_of(padded);
    const TensorView copy = padded.slice(2, 0, view.shape[2]);
    if (read && width != view.shape[2]) tensor_kernels().zero(padded, *execution_);
    if (read) tensor_kernels().copy(copy, view, *execution_);
    if (written) outputs_.emplace_back(view, copy);
    return rows_of(padded);
  }

  Arena& arena_;
  const Execution* execution_;
  std::vector<std::pair<TensorView, TensorView>> outputs_;
};

}  // namespace deltarelay::cuda
