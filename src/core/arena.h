#pragma once

#include <cstddef>
#include <cstdint>

#include "core/views.h"
#include "deltarelay/tensor.h"

namespace deltarelay {

/// Carves arrays out of a buffer. A default arena only counts, so the same code sizes a workspace and lays it out.
/// An array's offset depends only on what was taken before it, so a copy of the buffer has the same layout.
class Arena {
 public:
  /// Offsets are multiples of this, so arrays start on a GPU's cache lines if the buffer does.
  static constexpr std::size_t kStep = 256;
  static_assert(kStep % Buffer::kAlignment == 0);

  Arena() = default;
  explicit Arena(Buffer buffer) : buffer_(buffer) {}

  template <class T>
  T* take(std::size_t count) {
    static_assert(alignof(T) <= Buffer::kAlignment);
    T* const array = static_cast<T*>(rest().data);
    used_ += (count * sizeof(T) + kStep - 1) / kStep * kStep;
    return array;
  }

  Buffer take_buffer(std::size_t bytes) { return {take<std::byte>(bytes), bytes}; }

  TensorView take_tensor(DType dtype, Device device, std::initializer_list<std::int64_t> shape) {
    TensorView view = TensorView::contiguous(nullptr, dtype, device, shape);
    view.data = take<std::byte>(view.elements() * element_bytes(dtype));
    return view;
  }

  /// Contiguous, with the shape, type and device of `model`.
  TensorView take_like(const TensorView& model) {
    return contiguous_like(model, take<std::byte>(model.elements() * element_bytes(model.dtype)));
  }

  /// The size of a buffer that holds everything taken so far.
  [[nodiscard]] std::size_t bytes() const { return used_; }

  /// What has not been taken. Empty where the arena only counts.
  [[nodiscard]] Buffer rest() const {
    if (buffer_.data == nullptr) return {};
    return {static_cast<std::byte*>(buffer_.data) + used_, buffer_.bytes - used_};
  }

 private:
  Buffer buffer_;
  std::size_t used_ = 0;
};

/// Stands for memory that the caller has yet to bring. Checks tell tensors apart by address, and nothing reads it.
inline Arena unallocated(std::uintptr_t region) {
  constexpr std::uintptr_t kRegionBytes = std::uintptr_t{1} << 60;
  return Arena({reinterpret_cast<void*>(region * kRegionBytes), kRegionBytes});  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace deltarelay
