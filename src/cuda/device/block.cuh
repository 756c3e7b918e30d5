// 16x16 matrices spread over the registers of a warp, and their products on the tensor cores.
#pragma once

#include "cuda/device/numbers.cuh"

namespace deltarelay::cuda {

inline constexpr int kBlock = 16;

/// float32 values in the layout of a tensor-core accumulator: see `block_row` and `block_column`.
struct Block {
  float x[8];

  DELTARELAY_DEVICE float& operator[](int e) { return x[e]; }
  DELTARELAY_DEVICE float operator[](int e) const { return x[e]; }
};

/// Which of its thread's two rows element `e` is in.
DELTARELAY_DEVICE int row_half(int e) { return (e >> 1) & 1; }
DELTARELAY_DEVICE int block_row(int e) { return lane_index() / 4 + 8 * row_half(e); }
DELTARELAY_DEVICE int block_column(int e) { return 2 * (lane_index() % 4) + (e & 1) + 8 * (e >> 2); }

/// Whether column < row + `shift`, for a shift of 0 or 1.
DELTARELAY_DEVICE bool is_before_diagonal(int e, int shift = 0) {
  return row_half(e) == e / 4 ? block_column(e % 2) < block_row(0) + shift : row_half(e) == 1;
}

/// The block whose element e is `element(e)`.
template <class Function>
DELTARELAY_DEVICE Block make_block(Function element) {
  Block block;
  DELTARELAY_UNROLL
  for (int e = 0; e < 8; ++e) block[e] = element(e);
  return block;
}

DELTARELAY_DEVICE Block operator+(const Block& a, const Block& b) {
  return make_block([&](int e) { return a[e] + b[e]; });
}

DELTARELAY_DEVICE Block operator-(const Block& a, const Block& b) {
  return make_block([&](int e) { return a[e] - b[e]; });
}

DELTARELAY_DEVICE Block operator*(const Block& a, const Block& b) {
  return make_block([&](int e) { return a[e] * b[e]; });
}

DELTARELAY_DEVICE Block operator*(const Block& a, float factor) {
  return make_block([&](int e) { return a[e] * factor; });
}

DELTARELAY_DEVICE Block exp2_approx(const Block& block) {
  return make_block([&](int e) { return exp2_approx(block[e]); });
}

/// One value for each of a thread's two rows.
struct RowValues {
  float x[2];

  DELTARELAY_DEVICE float& operator[](int half) { return x[half]; }
  DELTARELAY_DEVICE float operator[](int half) const { return x[half]; }
};

DELTARELAY_DEVICE Block operator*(const Block& a, const RowValues& rows) {
  return make_block([&](int e) { return a[e] * rows[row_half(e)]; });
}

DELTARELAY_DEVICE RowValues operator*(const RowValues& a, const RowValues& b) { return {a[0] * b[0], a[1] * b[1]}; }

DELTARELAY_DEVICE RowValues row_values(const float* values) { return {values[block_row(0)], values[block_row(2)]}; }

/// The block with `values[column]` in every row.
DELTARELAY_DEVICE Block column_values(const float* values) {
  const float2 left = *reinterpret_cast<const float2*>(values + block_column(0));
  const float2 right = *reinterpret_cast<const float2*>(values + block_column(4));
  return {left.x, left.y, left.x, left.y, right.x, right.y, right.x, right.y};
}

/// Adds this thread's share of rowsum(a * b).
DELTARELAY_DEVICE void add_row_products(RowValues& sums, const Block& a, const Block& b) {
  DELTARELAY_UNROLL
  for (int e = 0; e < 8; ++e) sums[row_half(e)] += a[e] * b[e];
}

DELTARELAY_DEVICE RowValues quad_sum(const RowValues& shares) { return {quad_sum(shares[0]), quad_sum(shares[1])}; }

/// The sums over the 16 rows of two blocks side by side. Each lane gets that of column `column_of_sum()`.
DELTARELAY_DEVICE float column_sums(const Block& left, const Block& right) {
  float columns[8];
  DELTARELAY_UNROLL
  for (int i = 0; i < 4; ++i) {
    columns[i] = left[i + (i & 2)] + left[i + (i & 2) + 2];
    columns[4 + i] = right[i + (i & 2)] + right[i + (i & 2) + 2];
  }
  return scatter_sum<4>(columns);
}

DELTARELAY_DEVICE int column_of_sum() { return (lane_index() & 24) + lane_index() / 4 % 2 + 2 * (lane_index() % 4); }

DELTARELAY_DEVICE bool holds_diagonal() { return block_row(0) / 2 == lane_index() % 4; }

/// Where `holds_diagonal()`, the diagonal's elements in this thread's rows.
DELTARELAY_DEVICE RowValues diagonal_of(const Block& block) {
  return block_row(0) % 2 == 0 ? RowValues{block[0], block[6]} : RowValues{block[1], block[7]};
}

/// Calls `visit(row, value)` in the thread that holds each element of the diagonal.
template <class Visitor>
DELTARELAY_DEVICE void visit_diagonal(const RowValues& diagonal, Visitor visit) {
  if (!holds_diagonal()) return;
  visit(block_row(0), diagonal[0]);
  visit(block_row(2), diagonal[1]);
}

template <class Visitor>
DELTARELAY_DEVICE void visit_diagonal(const Block& block, Visitor visit) {
  visit_diagonal(diagonal_of(block), visit);
}

DELTARELAY_DEVICE Block with_diagonal(const Block& block, const RowValues& diagonal) {
  return make_block([&](int e) { return block_row(e) == block_column(e) ? diagonal[row_half(e)] : block[e]; });
}

/// A block rounded to the type that the tensor cores read. Pair p holds elements 2p and 2p + 1.
template <class E>
struct alignas(16) Operand {
  using Pair = std::conditional_t<kIsFloat<E>, float2, uint32_t>;
  Pair pair[4];
};

template <class E>
DELTARELAY_DEVICE Operand<E> round_to(const Block& block) {
  Operand<E> operand;
  DELTARELAY_UNROLL
  for (int p = 0; p < 4; ++p) {
    if constexpr (kIsFloat<E>) {
      operand.pair[p] = {block[2 * p], block[2 * p + 1]};
    } else {
      operand.pair[p] = pack_pair<E>(block[2 * p], block[2 * p + 1]);
    }
  }
  return operand;
}

template <class E>
DELTARELAY_DEVICE Block widen(const Operand<E>& operand) {
  return make_block([&](int e) {
    if constexpr (kIsFloat<E>) {
      return e % 2 == 0 ? operand.pair[e / 2].x : operand.pair[e / 2].y;
    } else {
      return unpack_pair<E>(operand.pair[e / 2], e % 2);
    }
  });
}

/// Zero where `keep(e)` is false, whatever stood there.
template <class E, class Predicate>
DELTARELAY_DEVICE Operand<E> select(Operand<E> operand, Predicate keep) {
  DELTARELAY_UNROLL
  for (int p = 0; p < 4; ++p) {
    if constexpr (kIsFloat<E>) {
      operand.pair[p] = {keep(2 * p) ? operand.pair[p].x : 0, keep(2 * p + 1) ? operand.pair[p].y : 0};
    } else {
      operand.pair[p] &= (keep(2 * p) ? 0xFFFFU : 0) | (keep(2 * p + 1) ? 0xFFFF0000U : 0);
    }
  }
  return operand;
}

/// The sum of two operands of which one is zero at each place.
template <class E>
DELTARELAY_DEVICE Operand<E> overlay(Operand<E> a, const Operand<E>& b) {
  DELTARELAY_UNROLL
  for (int p = 0; p < 4; ++p) {
    if constexpr (kIsFloat<E>) {
      a.pair[p] = {a.pair[p].x + b.pair[p].x, a.pair[p].y + b.pair[p].y};
    } else {
      a.pair[p] |= b.pair[p];
    }
  }
  return a;
}

// x = head + tail, where the head is exact in TF32. The tensor cores ignore an operand's 13 low bits. Rounding carries
// the GPU's NaN over into the sign, and leaves a zero; the tail keeps it.
DELTARELAY_DEVICE uint32_t tf32_head(float x) { return (__float_as_uint(x) + 0x1000U) & 0xFFFFE000U; }
DELTARELAY_DEVICE uint32_t tf32_tail(float x) { return __float_as_uint(x - __uint_as_float(tf32_head(x))); }

/// c[16x8] += a[16x8] b[8x8]^T. A pair holds two places of the sum, which may come in any order.
template <class SplitA, class SplitB>
DELTARELAY_DEVICE void multiply_tf32(float* c, float2 top, float2 bottom, float2 b, SplitA part_a, SplitB part_b) {
  mma_tf32(c, part_a(top.x), part_a(bottom.x), part_a(top.y), part_a(bottom.y), part_b(b.x), part_b(b.y));
}

/// c[16x8] += a b^T in float32, where b is the rows from 8 * `half` of `heads` + `tails`, and `head` and `tail` give
/// the bits of their elements. It takes three TF32 products, and adds their sum outside the tensor cores, which
/// truncate.
template <class Head, class Tail>
DELTARELAY_DEVICE void multiply_split(float* c, const Operand<float>& a, const Operand<float>& heads,
                                      const Operand<float>& tails, int half, Head head, Tail tail) {
  const auto left_head = [](float x) { return tf32_head(x); };
  const auto left_tail = [](float x) { return tf32_tail(x); };
  float sum[4] = {};
  DELTARELAY_UNROLL
  for (int p = 0; p < 4; p += 2) {
    multiply_tf32(sum, a.pair[p], a.pair[p + 1], heads.pair[p + half], left_tail, head);
    multiply_tf32(sum, a.pair[p], a.pair[p + 1], tails.pair[p + half], left_head, tail);
  }
  multiply_tf32(sum, a.pair[0], a.pair[1], heads.pair[half], left_head, head);
  multiply_tf32(sum, a.pair[2], a.pair[3], heads.pair[2 + half], left_head, head);
  DELTARELAY_UNROLL
  for (int e = 0; e < 4; ++e) c[e] += sum[e];
}

/// c[16x8] += a b^T, where b is the rows from 8 * `half` of `right`.
template <class E>
DELTARELAY_DEVICE void multiply_half(float* c, const Operand<E>& a, const Operand<E>& right, int half) {
  if constexpr (kIsFloat<E>) {
    multiply_split(
        c, a, right, right, half, [](float x) { return tf32_head(x); }, [](float x) { return tf32_tail(x); });
  } else if constexpr (kIsBfloat16<E>) {
    mma_bfloat16(c, a.pair[0], a.pair[1], a.pair[2], a.pair[3], right.pair[half], right.pair[2 + half]);
  } else {
    mma_float16(c, a.pair[0], a.pair[1], a.pair[2], a.pair[3], right.pair[half], right.pair[2 + half]);
  }
}

/// c += a b^T
template <class E>
DELTARELAY_DEVICE void multiply_add(Block& c, const Operand<E>& a, const Operand<E>& b) {
  multiply_half(c.x, a, b, 0);
  multiply_half(c.x + 4, a, b, 1);
}

/// For 16-bit types `multiply_add_wide` truncates both sides to TF32. This factor on one makes up for the mean loss.
template <class E>
inline constexpr float kTruncationMakeup = kIsFloat<E> ? 1 : 1 + 0x1.7p-11F;

/// c += a b^T on float32 values, at an accuracy well above that of the type E.
template <class E>
DELTARELAY_DEVICE void multiply_add_wide(Block& c, const Block& a, const Block& b) {
  const Operand<float> left = round_to<float>(a);
  const Operand<float> right = round_to<float>(b);
  if constexpr (kIsFloat<E>) {
    multiply_add(c, left, right);
  } else {
    const auto bits = [](float x) { return __float_as_uint(x); };
    DELTARELAY_UNROLL
    for (int p = 0; p < 4; ++p) {
      multiply_tf32(c.x + 4 * (p % 2), left.pair[p & 2], left.pair[(p & 2) + 1], right.pair[p], bits, bits);
    }
  }
}

}  // namespace deltarelay::cuda
