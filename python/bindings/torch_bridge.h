// Everything that the module knows about PyTorch, all of it looked up at import: nothing of PyTorch's is linked.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "deltarelay/tensor.h"

namespace deltarelay::python {

namespace nb = nanobind;

void import_torch();

/// Whether PyTorch knows of a collective that nobody has waited for.
bool collectives_pending();

/// None gives an absent view. The view lasts as long as the tensor. A collective's result is waited for.
TensorView view_of(nb::handle tensor, const char* op, const char* name, bool may_be_pending);

inline TensorView view_of(nb::handle tensor, const char* op, const char* name) {
  return view_of(tensor, op, name, !tensor.is_none() && collectives_pending());
}

/// What a forward on `input` saved.
Buffer saved_buffer(nb::handle saved, const char* op, const TensorView& input);

/// None is false.
bool flag(nb::handle value, const char* op, const char* name);

std::optional<float> number(nb::handle value, const char* op, const char* name);

[[noreturn]] void throw_type_error(const char* op, const char* name, const char* expected, nb::handle got);

/// Allocates through PyTorch, on the device of one tensor.
class Allocator {
 public:
  explicit Allocator(nb::handle model) : model_(model) {}

  /// Contiguous and uninitialised. Sets `view` to the new tensor.
  nb::object tensor(std::span<const std::int64_t> shape, DType dtype, TensorView& view) const;
  /// None for an absent `other`.
  nb::object like(const TensorView& other, TensorView& view) const;
  nb::object buffer(std::size_t bytes, Buffer& buffer) const;

 private:
  nb::handle model_;
};

/// PyTorch's current stream or thread count, and a workspace, for the length of one call on this thread.
class Invocation {
 public:
  explicit Invocation(Device device);
  Invocation(const Invocation&) = delete;
  Invocation& operator=(const Invocation&) = delete;
  ~Invocation();

  /// Checks the whole call, and returns the bytes of its workspace.
  template <class Call>
  [[nodiscard]] std::size_t measure(const Call& call) const {
    return workspace_bytes(call, execution_.threads);
  }

  template <class Call>
  void launch(const Call& call, std::size_t bytes, const Allocator& allocator) {
    if (bytes > 0) workspace_ = allocator.buffer(bytes, execution_.workspace);
    const nb::gil_scoped_release unlocked;
    run(call, execution_);
  }

  /// A uint8 tensor over a message, which lies in the running call's workspace or on the host.
  static nb::object tensor_over(const TensorView& bytes);
  /// The same for a contiguous view of any shape and type. None for an absent one.
  static nb::object shaped_tensor_over(const TensorView& view);

 private:
  Execution execution_;
  nb::object workspace_;
  const Invocation* outer_;
};

}  // namespace deltarelay::python
