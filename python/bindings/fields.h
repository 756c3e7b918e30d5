// Reads the package's named tuples by the names of their fields.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include "torch_bridge.h"

namespace deltarelay::python {

/// A name as a template argument, so that it becomes a Python string only once.
template <std::size_t Size>
struct FieldName {
  std::array<char, Size> text{};

  constexpr FieldName(const char (&name)[Size]) { std::copy_n(name, Size, text.begin()); }  // NOLINT: from a literal
};

/// An error names `op` and the field.
class Fields {
 public:
  Fields(nb::handle tuple, const char* op) : tuple_(tuple), op_(op) {}

  template <FieldName Name>
  static nb::object of(nb::handle tuple) {
    static const nb::handle key = PyUnicode_InternFromString(Name.text.data());
    return nb::getattr(tuple, key);
  }

  /// `argument` is what the caller knows the tensor as.
  template <FieldName Name>
  [[nodiscard]] TensorView view(const char* argument = Name.text.data()) const {
    const nb::object tensor = of<Name>(tuple_);
    if (tensor.is_none()) return {};
    if (!std::exchange(asked_, true)) pending_ = collectives_pending();
    return view_of(tensor, op_, argument, pending_);
  }

  template <FieldName Name>
  [[nodiscard]] bool flag() const {
    return python::flag(of<Name>(tuple_), op_, Name.text.data());
  }

  template <FieldName Name>
  [[nodiscard]] std::optional<bool> optional_flag() const {
    return of<Name>(tuple_).is_none() ? std::nullopt : std::optional(flag<Name>());
  }

  template <FieldName Name>
  [[nodiscard]] std::optional<float> number() const {
    return python::number(of<Name>(tuple_), op_, Name.text.data());
  }

  template <FieldName Name>
  [[nodiscard]] std::optional<std::int64_t> integer() const {
    const nb::object value = of<Name>(tuple_);
    if (value.is_none()) return std::nullopt;
    std::int64_t result = 0;
    if (!nb::try_cast(value, result)) throw_type_error(op_, Name.text.data(), "an integer or None", value);
    return result;
  }

  template <FieldName Name>
  [[nodiscard]] std::int64_t required_integer() const {
    const nb::object value = of<Name>(tuple_);
    std::int64_t result = 0;
    if (!nb::try_cast(value, result)) throw_type_error(op_, Name.text.data(), "an integer", value);
    return result;
  }

 private:
  nb::handle tuple_;
  const char* op_;
  mutable bool asked_ = false;  // Once for all the fields.
  mutable bool pending_ = false;
};

}  // namespace deltarelay::python
