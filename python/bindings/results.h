// The results of a call. They are described first, and get memory only once the library has accepted the whole call.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "core/views.h"
#include "torch_bridge.h"

namespace deltarelay::python {

/// Each method but `run` adds the next result, which is contiguous, and keeps its argument up to date.
class Results {
 public:
  /// They will lie on the device of `model`, whose view is `view`.
  Results(nb::object model, const TensorView& view) : model_(std::move(model)), device_(view.device) {}

  void none() { ++count_; }

  void tensor(std::span<const std::int64_t> shape, DType dtype, TensorView& view) {
    TensorView model{.dtype = dtype, .device = device_, .dims = static_cast<int>(shape.size())};
    std::ranges::copy(shape, model.shape.begin());
    view = contiguous_like(model, placeholder(model.elements() > 0));
    views_.at(count_++) = &view;
  }

  /// None for an absent `other`.
  void like(const TensorView& other, TensorView& view) {
    other.present() ? tensor(std::span(other.shape).first(other.dims), other.dtype, view) : none();
  }

  /// A float32 tensor if it is wanted, or None.
  void state(bool wanted, std::span<const std::int64_t> shape, TensorView& view) {
    wanted ? tensor(shape, DType::float32, view) : none();
  }

  void buffer(std::size_t bytes, Buffer& buffer) {
    buffer = {placeholder(bytes > 0), bytes};
    buffers_.at(count_++) = &buffer;
  }

  template <class Call>
  nb::tuple run(const Call& call) const {
    Invocation invocation(device_);
    const std::size_t workspace = invocation.measure(call);
    const Allocator allocator(model_);
    nb::tuple results = nb::steal<nb::tuple>(PyTuple_New(static_cast<Py_ssize_t>(count_)));
    if (!results.is_valid()) throw nb::python_error();
    for (std::size_t index = 0; index < count_; ++index) {
      PyTuple_SetItem(results.ptr(), static_cast<Py_ssize_t>(index), allocate(index, allocator).release().ptr());
    }
    invocation.launch(call, workspace, allocator);
    return results;
  }

 private:
  static constexpr std::size_t kMost = 11;

  /// The library's checks tell tensors apart by address, and read no result.
  [[nodiscard]] void* placeholder(bool has_elements) const {
    return has_elements ? reinterpret_cast<void*>((count_ + 1) << 56) : nullptr;  // NOLINT(performance-no-int-to-ptr)
  }

  [[nodiscard]] nb::object allocate(std::size_t index, const Allocator& allocator) const {
    if (Buffer* buffer = buffers_[index]) return allocator.buffer(buffer->bytes, *buffer);
    if (TensorView* view = views_[index]) return allocator.like(*view, *view);
    return nb::none();
  }

  nb::object model_;
  Device device_;
  std::array<TensorView*, kMost> views_{};
  std::array<Buffer*, kMost> buffers_{};
  std::size_t count_ = 0;
};

}  // namespace deltarelay::python
