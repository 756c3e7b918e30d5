// Products of rows that lie anywhere. A result's bits do not depend on which other rows are in the lists.
#pragma once

#include "cpu/sparse/rows.h"

namespace deltarelay::cpu::sparse::DELTARELAY_TARGET {

/// The rows of a block of sums, which has four vectors in each.
inline constexpr int kBlockRows = kRegisters / 8;

template <int Count>
DELTARELAY_INLINE void dot_block(Rows result, Rows left, int row, const float* const (&right)[4], int column) {
  Vector sums[Count][4] = {};
  const float* lefts[Count];
  for (int each = 0; each < Count; ++each) lefts[each] = left[row + each];
  for (int depth = 0; depth < left.width; depth += kLanes) {
    DELTARELAY_UNROLL
    for (int index = 0; index < Count * 4; ++index) {
      Vector& sum = sums[index / 4][index % 4];
      sum = multiply_add(load(lefts[index / 4] + depth), load(right[index % 4] + depth), sum);
    }
  }
  DELTARELAY_UNROLL
  for (int each = 0; each < Count; ++each) store_quad(result[row + each] + column, sum_lanes(sums[each]));
}

/// result[i][j] = left[i] . right[j]. It may also write the rest of the last tile.
__attribute__((noinline)) inline void dot_products(Rows result, Rows left, Rows right) {
  for (int column = 0; column < right.count; column += 4) {
    const float* rights[4];
    for (int each = 0; each < 4; ++each) rights[each] = right[clamp_to(column + each, right.count - 1)];
    int row = 0;
    for (; row + kBlockRows <= left.count; row += kBlockRows) dot_block<kBlockRows>(result, left, row, rights, column);
    for (; row < left.count; ++row) dot_block<1>(result, left, row, rights, column);
  }
}

/// A matrix with any two strides.
struct Factors {
  const float* data;
  std::int64_t row_stride;
  std::int64_t column_stride;

  static Factors of(Rows rows) { return {rows.data, rows.width, 1}; }
  [[nodiscard]] Factors transposed() const { return {data, column_stride, row_stride}; }
  [[nodiscard]] float at(int row, int column) const { return data[row * row_stride + column * column_stride]; }
};

/// Takes the terms from `begin` up to `terms.count`.
template <int Count, int Vectors>
DELTARELAY_INLINE void add_block(Rows result, int row, int column, Factors factors, Rows terms, int begin) {
  Vector sums[Count][Vectors];
  const auto for_each_sum = [&](auto visit) __attribute__((always_inline)) {
    DELTARELAY_UNROLL
    for (int index = 0; index < Count * Vectors; ++index) {
      visit(sums[index / Vectors][index % Vectors], row + index / Vectors, column + index % Vectors * kLanes);
    }
  };
  for_each_sum([&](Vector& sum, int i, int j) { sum = load(result[i] + j); });
  for (int index = begin; index < terms.count; ++index) {
    const float* const term = terms[index];
    for_each_sum(
        [&](Vector& sum, int i, int j) { sum = multiply_add(splat(factors.at(i, index)), load(term + j), sum); });
  }
  for_each_sum([&](const Vector& sum, int i, int j) { store(result[i] + j, sum); });
}

template <int Count>
DELTARELAY_INLINE void add_rows(Rows result, int row, Factors factors, Rows terms, int begin) {
  int column = 0;
  for (; column + 4 * kLanes <= result.width; column += 4 * kLanes) {
    add_block<Count, 4>(result, row, column, factors, terms, begin);
  }
  for (; column < result.width; column += kLanes) add_block<Count, 1>(result, row, column, factors, terms, begin);
}

/// result[i] += factors[i][j] * terms[j], for each j in turn. No row of `result` is listed twice.
__attribute__((noinline)) inline void add_products(Rows result, Factors factors, Rows terms) {
  constexpr int kCachedTerms = 32;
  for (int begin = 0; begin < terms.count; begin += kCachedTerms) {
    const Rows some = terms.first(clamp_to(begin + kCachedTerms, terms.count));
    int row = 0;
    for (; row + kBlockRows <= result.count; row += kBlockRows) add_rows<kBlockRows>(result, row, factors, some, begin);
    for (; row < result.count; ++row) add_rows<1>(result, row, factors, some, begin);
  }
}

}  // namespace deltarelay::cpu::sparse::DELTARELAY_TARGET
