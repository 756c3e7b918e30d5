#pragma once

#include <limits>

#include "cuda/device/lanes.cuh"
#include "interface/row_offsets.h"

namespace deltarelay::cuda::logprobs {

inline constexpr float kNothing = -std::numeric_limits<float>::infinity();

/// A row of any size, stride and alignment, in vectors of 16 bytes. Vector v starts at column `v * kEach - shift`. With
/// the row's own shift, all but the first and the last are one access each. The rest go element by element.
template <class E>
class VectorRow {
 public:
  static constexpr int kEach = Lanes<E>::kCount;

  DELTARELAY_DEVICE VectorRow(const TensorView& tensor, int64_t offset)
      : data_(static_cast<E*>(tensor.data) + offset),
        size_(column_count(tensor)),
        stride_(column_stride(tensor)),
        shift_(stride_ == 1 ? static_cast<int>(reinterpret_cast<uintptr_t>(data_) / sizeof(E) % kEach) : 0),
        aligned_(stride_ == 1) {}

  /// Takes the columns of another row's vectors.
  DELTARELAY_DEVICE void follow(const VectorRow& other) {
    aligned_ = aligned_ && shift_ == other.shift_;
    shift_ = other.shift_;
  }

  [[nodiscard]] DELTARELAY_DEVICE int64_t start(int64_t vector) const { return vector * kEach - shift_; }
  [[nodiscard]] DELTARELAY_DEVICE bool reaches(int64_t vector) const { return start(vector) < size_; }

  /// The vectors `first`, `first + step` and so on. Columns that do not exist are -inf.
  template <int kCount>
  DELTARELAY_DEVICE void load(uint4 (&packed)[kCount], int64_t first, int step) const {
    if (is_whole(first) && is_whole(first + (kCount - 1) * step)) {
      DELTARELAY_UNROLL
      for (int i = 0; i < kCount; ++i) packed[i] = address(first)[i * step];
    } else {
      DELTARELAY_UNROLL
      for (int i = 0; i < kCount; ++i)
        packed[i] = is_whole(first + i * step) ? *address(first + i * step) : gather(first + i * step);
    }
  }

  DELTARELAY_DEVICE void store(int64_t vector, const Lanes<E>& lanes) const {
    if (is_whole(vector)) {
      __stcs(address(vector), lanes.pack());  // nvcc splits a plain store here into four.
    } else if (reaches(vector)) {
      scatter(data_, size_, stride_, start(vector), lanes.pack());
    }
  }

 private:
  [[nodiscard]] DELTARELAY_DEVICE bool has(int64_t column) const {
    return static_cast<uint64_t>(column) < static_cast<uint64_t>(size_);
  }

  [[nodiscard]] DELTARELAY_DEVICE bool is_whole(int64_t vector) const {
    return aligned_ && start(vector) >= 0 && start(vector) + kEach <= size_;
  }

  [[nodiscard]] DELTARELAY_DEVICE uint4* address(int64_t vector) const {
    return reinterpret_cast<uint4*>(data_ + start(vector));
  }

  [[nodiscard]] DELTARELAY_DEVICE uint4 gather(int64_t vector) const {
    Lanes<E> lanes;
    DELTARELAY_UNROLL
    for (float& lane : lanes.at) lane = kNothing;
    if (!reaches(vector)) return lanes.pack();
    DELTARELAY_UNROLL
    for (int i = 0; i < kEach; ++i) {
      if (has(start(vector) + i)) lanes.at[i] = to_float(data_[(start(vector) + i) * stride_]);
    }
    return lanes.pack();
  }

  /// Rare, so one copy serves every store.
  static DELTARELAY_CALLED void scatter(E* data, int64_t size, int64_t stride, int64_t first, uint4 packed) {
    const Lanes<E> lanes = Lanes<E>::unpack(packed);
    DELTARELAY_UNROLL
    for (int i = 0; i < kEach; ++i) {
      if (first + i >= 0 && first + i < size) data[(first + i) * stride] = from_float<E>(lanes.at[i]);
    }
  }

  E* data_;
  int64_t size_;
  int64_t stride_;
  int shift_;
  bool aligned_;
};

}  // namespace deltarelay::cuda::logprobs
