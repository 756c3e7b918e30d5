// Finds the rows of tensors [..., columns]. The functions are constexpr so that kernels on a GPU can call them too.
#pragma once

#include <array>
#include <cstdint>

#include "deltarelay/tensor.h"

namespace deltarelay {

constexpr std::int64_t column_count(const TensorView& view) { return view.shape[view.dims - 1]; }
constexpr std::int64_t column_stride(const TensorView& view) { return view.strides[view.dims - 1]; }
constexpr std::int64_t divide_up(std::int64_t count, std::int64_t size) { return (count + size - 1) / size; }

/// For tensors whose leading dimensions have the same sizes, and any strides. Rows count in row-major order.
template <int kTensors>
class RowOffsets {
 public:
  using Offsets = std::array<std::int64_t, kTensors>;

  /// Joins the dimensions that run on in every tensor.
  RowOffsets(const std::array<const TensorView*, kTensors>& tensors, int leading_dims) {
    for (int dim = leading_dims - 1; dim >= 0; --dim) {
      const std::int64_t size = tensors[0]->shape[dim];
      if (size > 1) add_outer(tensors, dim);
      count_ *= size;
    }
  }

  [[nodiscard]] constexpr std::int64_t count() const { return count_; }

  /// Where the row starts in each tensor, in elements.
  [[nodiscard]] constexpr Offsets operator[](std::int64_t row) const {
    Offsets offsets{};
    for (int dim = 0; dim < kMaxDims && dim < dims_; ++dim) {
      const Dimension& dimension = dimensions_[dim];
      const std::int64_t outer = dim + 1 == dims_ ? 0 : dimension.quotient(row);
      const std::int64_t index = row - outer * dimension.size;
      for (int tensor = 0; tensor < kTensors; ++tensor) offsets[tensor] += index * dimension.strides[tensor];
      row = outer;
    }
    return offsets;
  }

 private:
  static constexpr int kMaxDims = TensorView::kMaxDims - 1;

  struct Dimension {
    std::int64_t size = 1;
    std::uint64_t reciprocal = 0;  ///< (2^64 - 1) / size
    Offsets strides{};

    /// The product with the reciprocal falls short by at most 1.
    [[nodiscard]] constexpr std::int64_t quotient(std::int64_t row) const {
      const auto estimate = static_cast<std::int64_t>(__uint128_t{static_cast<std::uint64_t>(row)} * reciprocal >> 64U);
      return estimate + (row - estimate * size >= size ? 1 : 0);
    }
  };

  void add_outer(const std::array<const TensorView*, kTensors>& tensors, int dim) {
    bool runs_on = dims_ > 0;
    for (int tensor = 0; runs_on && tensor < kTensors; ++tensor) {
      runs_on = tensors[tensor]->strides[dim] == dimensions_[dims_ - 1].size * dimensions_[dims_ - 1].strides[tensor];
    }
    Dimension& outer = dimensions_[runs_on ? dims_ - 1 : dims_++];
    for (int tensor = 0; !runs_on && tensor < kTensors; ++tensor) outer.strides[tensor] = tensors[tensor]->strides[dim];
    outer.size *= tensors[0]->shape[dim];
    outer.reciprocal = UINT64_MAX / outer.size;
  }

  std::int64_t count_ = 1;
  int dims_ = 0;
  std::array<Dimension, kMaxDims> dimensions_{};  // The innermost first.
};

}  // namespace deltarelay
