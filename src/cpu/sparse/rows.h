// Padded float32 rows: moving them from and to tensors, and their softmax.
#pragma once

#include <cstdint>

#include "cpu/simd/functions.h"
#include "cpu/simd/strided.h"
#include "cpu/sparse/tasks.h"

namespace deltarelay::cpu::sparse::DELTARELAY_TARGET {

using namespace cpu::DELTARELAY_TARGET;

inline constexpr float kLowest = -__builtin_inff();

constexpr int padded(std::int64_t size) { return tiles_for(static_cast<int>(size)) * kTile; }

/// Rows that lie evenly apart, or those of them that `chosen` lists.
struct Rows {
  float* data = nullptr;
  int width = 0;
  int count = 0;
  const std::int32_t* chosen = nullptr;

  static Rows take(Arena& arena, int count, std::int64_t size) {
    return {arena.take<float>(static_cast<std::size_t>(count) * padded(size)), padded(size), count};
  }

  [[nodiscard]] float* operator[](int index) const {
    return data + std::int64_t{chosen == nullptr ? index : chosen[index]} * width;
  }
  [[nodiscard]] Rows first(int some) const { return {data, width, some, chosen}; }
  void clear() const { std::memset(data, 0, sizeof(float) * count * width); }
};

/// view[token, head], of a view [T, H, size].
inline StridedRow head_of(const TensorView& view, std::int64_t token, std::int64_t head) {
  return StridedRow::of(view, token * view.strides[0] + head * view.strides[1]);
}

/// An element of a view with one or two dimensions.
template <class Element = float>
DELTARELAY_INLINE Element& element(const TensorView& view, std::int64_t row, std::int64_t column = 0) {
  return static_cast<Element*>(view.data)[row * view.strides[0] + column * view.strides[1]];
}

/// row = factor * source, padded with zeros.
__attribute__((noinline)) inline void load_row(float* row, const StridedRow& source, float factor = 1) {
  with_type_of(source, [&]<class Element>(Element /*type*/) {
    for (int column = 0; column < padded(source.size); column += kLanes) {
      store(row + column, column < source.size ? load_columns<Element>(source, column) * factor : Vector{});
    }
  });
}

/// destination = factor * row, or zeros without a row.
__attribute__((noinline)) inline void store_row(const StridedRow& destination, const float* row, float factor = 1) {
  with_type_of(destination, [&]<class Element>(Element /*type*/) {
    for (int column = 0; column < destination.size; column += kLanes) {
      store_columns<Element>(destination, column, row == nullptr ? Vector{} : load(row + column) * factor);
    }
  });
}

/// As many heads of one token as there are rows.
inline void load_heads(Rows rows, const TensorView& view, std::int64_t token, int first_head, float factor = 1) {
  for (int row = 0; row < rows.count; ++row) load_row(rows[row], head_of(view, token, first_head + row), factor);
}

inline void pack(const Packed& packed, std::int64_t first, const TensorView& view) {
  for (std::int64_t row = 0; row < view.shape[0]; ++row) {
    for (std::int64_t head = 0; head < view.shape[1]; ++head) {
      load_row(packed.row(head, first + row), head_of(view, row, head));
    }
  }
}

inline void unpack(const Packed& packed, std::int64_t first, const TensorView& view) {
  for (std::int64_t row = 0; row < view.shape[0]; ++row) {
    for (std::int64_t head = 0; head < view.shape[1]; ++head) {
      store_row(head_of(view, row, head), packed.data == nullptr ? nullptr : packed.row(head, first + row));
    }
  }
}

/// Sets what lies between `count` and the end of its tile.
inline void pad(float* row, int count, float value) {
  for (int index = count; index < padded(count); ++index) row[index] = value;
}

/// Of some scores: the highest, and the sum of exp(score - highest).
struct Softmax {
  float maximum = kLowest;
  float sum = 0;

  /// Replaces each score by its term of that sum.
  static Softmax exponentiate(float* scores, int count) {
    pad(scores, count, kLowest);
    Vector maxima = splat(kLowest);
    for (int index = 0; index < count; index += kLanes) {
      maxima = load(scores + index) > maxima ? load(scores + index) : maxima;
    }
    Softmax result;
    for (int lane = 0; lane < kLanes; ++lane)
      result.maximum = maxima[lane] > result.maximum ? maxima[lane] : result.maximum;
    // A float32 sum of a whole long row would lose its small terms.
    constexpr int kRun = 32 * kLanes;
    double total = 0;
    for (int index = 0; index < count;) {
      Vector sums{};
      for (const int end = index + clamp_to(count - index, kRun); index < end; index += kLanes) {
        store(scores + index, exponential(load(scores + index) - result.reference()));
        sums += load(scores + index);
      }
      total += sum_lanes(sums);
    }
    result.sum = static_cast<float>(total);
    return result;
  }

  /// Of these scores and others together.
  [[nodiscard]] Softmax with(Softmax other) const {
    Softmax both{other.maximum > maximum ? other.maximum : maximum};
    const auto restated = [&](Softmax part) {
      return part.sum * exponential(splat(part.maximum - both.reference()))[0];
    };
    both.sum = restated(*this) + restated(other);
    return both;
  }

  /// Replaces scores by their weights. Without a sum there are none.
  void normalise(float* scores, int count) const {
    pad(scores, count, kLowest);
    const float inverse = 1 / sum;
    for (int index = 0; index < count; index += kLanes) {
      store(scores + index, sum == 0 ? Vector{} : exponential(load(scores + index) - reference()) * inverse);
    }
  }

  [[nodiscard]] float reference() const { return maximum == kLowest ? 0 : maximum; }
};

}  // namespace deltarelay::cpu::sparse::DELTARELAY_TARGET
