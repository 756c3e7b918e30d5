// Changes the float type of tensors [rows, heads, size].
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "launch/launcher.h"
#include "parallel/shipment.h"

namespace deltarelay::parallel {

inline TensorView in_float32(TensorView model) {
  model.dtype = DType::float32;
  return model;
}

/// The merge is the kernel that changes types. Merged with itself at equal weights, a tensor keeps its values.
class Conversion {
 public:
  explicit Conversion(Launcher& launcher) : launcher_(launcher) {}

  void operator()(const TensorView& destination, const TensorView& source) {
    if (source.elements() == 0) return;
    if (source.dtype == destination.dtype) return launcher_.copy(destination, source);
    if (!one_.present()) one_ = launcher_.upload(std::array{std::bit_cast<std::int64_t>(std::array{1.0F, 1.0F})});
    TensorView ones = in_float32(source.select(2, 0));
    AttentionResult result{destination, launcher_.take_like(ones), launcher_.take_like(ones)};
    ones.data = one_.data;
    ones.strides = {};
    for_each_column_block(source, [&](const auto& columns) {
      result.output = columns(destination);
      launcher_.run(AttentionMerge{{columns(source), ones, ones}, {columns(source), ones, ones}, result});
    });
  }

 private:
  Launcher& launcher_;
  TensorView one_;
};

}  // namespace deltarelay::parallel
