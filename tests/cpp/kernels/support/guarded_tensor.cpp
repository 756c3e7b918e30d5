#include "support/guarded_tensor.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <stdexcept>

#ifdef DELTARELAY_SANITIZE
#include <sanitizer/asan_interface.h>
#endif

namespace deltarelay::testing {
namespace {

constexpr std::size_t kGuardBytes = 4096;
constexpr std::size_t kStorageAlignment = 256;
constexpr std::byte kUnwritten{0xFF};
constexpr double kInfinity = std::numeric_limits<double>::infinity();

bool is_unwritten(const std::byte* begin, std::size_t bytes) {
  return std::all_of(begin, begin + bytes, [](std::byte value) { return value == kUnwritten; });
}

std::uint16_t encode_float16(double rounded) {
  const int sign = std::signbit(rounded) ? 0x8000 : 0;
  const double magnitude = std::abs(rounded);
  if (!std::isfinite(magnitude)) return sign | (std::isnan(magnitude) ? 0x7E00 : 0x7C00);
  const int exponent = magnitude < 0x1p-14 ? -14 : std::ilogb(magnitude);
  return sign | (((exponent + 14) << 10) + static_cast<int>(std::ldexp(magnitude, 10 - exponent)));
}

double decode_float16(std::uint16_t bits) {
  const int exponent = (bits >> 10) & 31;
  const int fraction = bits & 1023;
  double magnitude = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(fraction + 1024, exponent - 25);
  if (exponent == 31) magnitude = fraction == 0 ? kInfinity : std::nan("");
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

template <class T>
T& element(const TensorView& view, std::int64_t offset) {
  return static_cast<T*>(view.data)[offset];
}

void set(const TensorView& view, std::int64_t offset, double value) {
  switch (view.dtype) {
    case DType::float32:
      element<float>(view, offset) = static_cast<float>(value);
      break;
    case DType::bfloat16:
      element<std::uint16_t>(view, offset) =
          std::bit_cast<std::uint32_t>(static_cast<float>(round_to(view.dtype, value))) >> 16;
      break;
    case DType::float16:
      element<std::uint16_t>(view, offset) = encode_float16(round_to(view.dtype, value));
      break;
    case DType::float64:
      element<double>(view, offset) = value;
      break;
    case DType::int32:
      element<std::int32_t>(view, offset) = static_cast<std::int32_t>(value);
      break;
    case DType::int64:
      element<std::int64_t>(view, offset) = static_cast<std::int64_t>(value);
      break;
    default:
      element<std::uint8_t>(view, offset) = static_cast<std::uint8_t>(value);
  }
}

double get(const TensorView& view, std::int64_t offset) {
  switch (view.dtype) {
    case DType::float32:
      return element<float>(view, offset);
    case DType::bfloat16:
      return std::bit_cast<float>(std::uint32_t{element<std::uint16_t>(view, offset)} << 16);
    case DType::float16:
      return decode_float16(element<std::uint16_t>(view, offset));
    case DType::float64:
      return element<double>(view, offset);
    case DType::int32:
      return element<std::int32_t>(view, offset);
    case DType::int64:
      return static_cast<double>(element<std::int64_t>(view, offset));
    default:
      return element<std::uint8_t>(view, offset);
  }
}

/// Calls `visit` with the offset of each element, in row-major order.
template <class Visit>
void for_each_offset(const TensorView& view, const Visit& visit, int dim = 0, std::int64_t offset = 0) {
  if (view.dims == 0) return visit(offset);
  for (std::int64_t index = 0; index < view.shape[dim]; ++index, offset += view.strides[dim]) {
    dim + 1 == view.dims ? visit(offset) : for_each_offset(view, visit, dim + 1, offset);
  }
}

TensorView lay_out(DType dtype, Device device, const Shape& shape, Layout layout) {
  TensorView view{.dtype = dtype, .device = device, .dims = static_cast<int>(shape.size())};
  std::copy(shape.begin(), shape.end(), view.shape.begin());
  std::vector<int> fastest_first(shape.size());
  std::iota(fastest_first.rbegin(), fastest_first.rend(), 0);
  if (layout == Layout::scattered) std::reverse(fastest_first.begin(), fastest_first.end());
  if (layout == Layout::transposed && view.dims >= 2) std::swap(fastest_first[0], fastest_first[1]);
  std::int64_t stride = layout == Layout::scattered ? 2 : 1;
  for (const int dim : fastest_first) {
    view.strides[dim] = stride;
    stride *= std::max<std::int64_t>(shape[dim], 1);
    if (layout == Layout::row_gaps) stride += 16;
    if (layout == Layout::unaligned) stride += 1;
  }
  return view;
}

/// With room for an unaligned start.
std::size_t span_bytes(const TensorView& view) {
  std::int64_t last = 0;
  for (int dim = 0; dim < view.dims; ++dim) last += std::max<std::int64_t>(view.shape[dim] - 1, 0) * view.strides[dim];
  return (last + 2) * element_bytes(view.dtype);
}

}  // namespace

double round_to(DType dtype, double value) {
  if (dtype == DType::float32) return static_cast<float>(value);
  if (value == 0 || !std::isfinite(value)) return value;
  const bool half = dtype == DType::float16;
  const int last_place = half ? std::max(std::ilogb(value), -14) - 10 : std::max(std::ilogb(value), -126) - 7;
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
  return std::abs(rounded) >= (half ? 0x1p16 : 0x1p128) ? std::copysign(kInfinity, value) : rounded;
}

GuardedBuffer::GuardedBuffer(const Backend& backend, std::size_t bytes) : bytes_(bytes) {
  const std::size_t total = bytes + 2 * kGuardBytes;
  storage_.reset(
      static_cast<std::byte*>(backend.memory->allocate(total, kStorageAlignment)),
      [memory = backend.memory, total](std::byte* data) { memory->deallocate(data, total, kStorageAlignment); });
  std::fill_n(storage_.get(), total, kUnwritten);
#ifdef DELTARELAY_SANITIZE
  // Reading a guard is then an error too, except in this file, which is not instrumented.
  __asan_poison_memory_region(storage_.get(), kGuardBytes);
  __asan_poison_memory_region(storage_.get() + kGuardBytes + bytes, kGuardBytes);
#endif
}

Buffer GuardedBuffer::buffer() const { return {storage_.get() + kGuardBytes, bytes_}; }

void GuardedBuffer::check_guards() const {
  if (!is_unwritten(storage_.get(), kGuardBytes) || !is_unwritten(storage_.get() + kGuardBytes + bytes_, kGuardBytes)) {
    throw std::logic_error("a kernel wrote outside its buffer");
  }
}

GuardedTensor::GuardedTensor(const Backend& backend, DType dtype, const Shape& shape, Layout layout)
    : view_(lay_out(dtype, backend.device, shape, layout)), memory_(backend, span_bytes(view_)) {
  view_.data =
      static_cast<std::byte*>(memory_.buffer().data) + (layout == Layout::unaligned ? element_bytes(dtype) : 0);
}

void GuardedTensor::write(const Values& values) const { write_values(view_, values); }

Values GuardedTensor::read() const {
  memory_.check_guards();
  const auto* begin = static_cast<const std::byte*>(memory_.buffer().data);
  std::vector<std::byte> gaps(begin, begin + memory_.buffer().bytes);
  std::byte* first = gaps.data() + (static_cast<const std::byte*>(view_.data) - begin);
  const int size = element_bytes(view_.dtype);
  for_each_offset(view_, [&](std::int64_t offset) { std::fill_n(first + offset * size, size, kUnwritten); });
  if (!is_unwritten(gaps.data(), gaps.size())) throw std::logic_error("a kernel wrote between a tensor's elements");
  return read_values(view_);
}

void write_values(const TensorView& view, const Values& values) {
  if (std::ssize(values) != view.elements()) throw std::logic_error("the values do not fit the tensor");
  auto next = values.begin();
  for_each_offset(view, [&](std::int64_t offset) { set(view, offset, *next++); });
}

Values read_values(const TensorView& view) {
  Values values;
  values.reserve(view.elements());
  for_each_offset(view, [&](std::int64_t offset) { values.push_back(get(view, offset)); });
  return values;
}

}  // namespace deltarelay::testing
