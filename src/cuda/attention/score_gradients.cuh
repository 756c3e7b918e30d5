// The backward's formulas for a warp's 16 rows: P from S, and dS from P and dP.
#pragma once

#include <cmath>

#include "cuda/attention/arguments.h"
#include "cuda/device/block.cuh"
#include "cuda/device/gains.cuh"

namespace deltarelay::cuda::attention {

inline constexpr int kLog2WeightGain = 12;

/// In float16, P is 2^12 times too large. dS has that gain and one more, which takes |dP - rowsum(dO * O)| below 2.
/// The rows' constants include both.
struct Gains {
  float weights = 1;
  float differences = 1;

  /// Of key head `head` / `group`.
  template <class E>
  DELTARELAY_DEVICE static Gains of(const Peaks* peaks, int heads, const WorkTile& tile, int head, int group) {
    if constexpr (kNeedsGains<E>) {
      const Peaks own = peaks[static_cast<int64_t>(tile.query_slot) * heads + head / group];
      const float squares = __uint_as_float(own.gradients) * __uint_as_float(own.values);
      return {1 << kLog2WeightGain, squares < 0x1p-120F ? 1 : power_below(rsqrt_approx(squares))};
    } else {
      return {};
    }
  }

  /// What takes them out of dQ or dK (0), or out of dV (1).
  [[nodiscard]] DELTARELAY_DEVICE float undo(int which) const {
    return inverse_of(which == 0 ? weights * differences : weights);
  }
};

/// A backward's constants where the queries are the rows.
struct QueryRows {
  RowValues log2_sums;
  RowValues dots;

  /// `row` is the warp's first.
  DELTARELAY_DEVICE static QueryRows of(const PassArguments& pass, const WorkTile& tile, int row, int head) {
    const int place = max(row + missing(tile.band.rows, kConstantRows), 0);
    const RowConstants& constants = pass.constants_of(tile.query_slot + place / kConstantRows, head);
    return {row_values(constants.log2_sum + place % kConstantRows), row_values(constants.dot + place % kConstantRows)};
  }

  [[nodiscard]] DELTARELAY_DEVICE Block log2_sum(int /*b*/) const { return spread(log2_sums); }
  [[nodiscard]] DELTARELAY_DEVICE Block dot(int /*b*/) const { return spread(dots); }

  DELTARELAY_DEVICE static Block spread(const RowValues& values) {
    return make_block([&](int e) { return values[row_half(e)]; });
  }
};

/// The same where they are the columns.
struct QueryColumns {
  const RowConstants& constants;

  [[nodiscard]] DELTARELAY_DEVICE Block log2_sum(int b) const { return column_values(constants.log2_sum + b * kBlock); }
  [[nodiscard]] DELTARELAY_DEVICE Block dot(int b) const { return column_values(constants.dot + b * kBlock); }
};

/// S becomes P, before any mask.
template <int kBlocks, class Queries>
DELTARELAY_DEVICE void recompute_weights(Block (&scores)[kBlocks], float scale, const Queries& queries) {
  DELTARELAY_UNROLL
  for (int b = 0; b < kBlocks; ++b) {
    const Block log2_sum = queries.log2_sum(b);
    scores[b] = make_block([&](int e) { return exp2_approx(fmaf(scores[b][e], scale * kLog2E, -log2_sum[e])); });
  }
}

/// dS = P * (dP - rowsum(dO * O))
template <class E, int kBlocks, class Queries>
DELTARELAY_DEVICE void score_gradients(Operand<E> (&result)[kBlocks], const Block (&weights)[kBlocks],
                                       const Block (&grad_weights)[kBlocks], const Queries& queries,
                                       const Gains& gains) {
  DELTARELAY_UNROLL
  for (int b = 0; b < kBlocks; ++b)
    result[b] = round_to<E>(weights[b] * (grad_weights[b] * gains.differences - queries.dot(b)));
}

/// The same from a rounded P, which `result` may replace.
template <class E, int kBlocks, class Queries>
DELTARELAY_DEVICE void score_gradients(Operand<E> (&result)[kBlocks], const Operand<E> (&weights)[kBlocks],
                                       const Block (&grad_weights)[kBlocks], const Queries& queries,
                                       const Gains& gains) {
  DELTARELAY_UNROLL
  for (int b = 0; b < kBlocks; ++b)
    result[b] = round_to<E>(widen(weights[b]) * (grad_weights[b] * gains.differences - queries.dot(b)));
}

}  // namespace deltarelay::cuda::attention
