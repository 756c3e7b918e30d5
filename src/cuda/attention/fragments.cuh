// What both kernel families do to a warp's 16 rows of scores and results, which lie in registers as a row of blocks.
#pragma once

#include <cmath>
#include <limits>

#include "cuda/attention/arguments.h"
#include "cuda/device/tile.cuh"

namespace deltarelay::cuda::attention {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class E>
DELTARELAY_DEVICE E* row_of(const Rows& rows, int64_t token, int head) {
  return static_cast<E*>(rows.data) + token * rows.token_stride + head * rows.head_stride;
}

/// Calls `visit(b, e)` for each element of a row of blocks.
template <int kBlocks, class Visitor>
DELTARELAY_DEVICE void for_each_element(Visitor visit) {
  DELTARELAY_UNROLL
  for (int b = 0; b < kBlocks; ++b) {
    DELTARELAY_UNROLL
    for (int e = 0; e < 8; ++e) visit(b, e);
  }
}

template <int kBlocks>
DELTARELAY_DEVICE void scale_rows(Block (&blocks)[kBlocks], const RowValues& factors) {
  for_each_element<kBlocks>([&](int b, int e) { blocks[b][e] *= factors[row_half(e)]; });
}

/// The blocks of `size` columns in which `rows` rows from `first_row` on need no mask.
DELTARELAY_DEVICE Interval open_blocks(const Band& band, int first_row, int rows, int size) {
  const Interval common = band.common_columns({first_row, first_row + rows});
  if (first_row < 0 || common.empty()) return {};
  const int shift = missing(band.columns, size);
  return {(common.begin + shift + size - 1) / size, (common.end + shift) / size};
}

/// Sets the pairs outside the band to `hidden`, and those of missing rows and columns. `row` is the warp's first.
template <int kBlocks>
DELTARELAY_DEVICE void hide_outside(Block (&pairs)[kBlocks], const Band& band, int row, int first_column,
                                    float hidden) {
  const int origin = first_column + block_column(0);
  int begin[2];
  int end[2];
  DELTARELAY_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int own = row + block_row(2 * half);
    begin[half] = max(own + band.lowest, 0) - origin;
    end[half] = own < 0 ? begin[half] : min(own + band.highest + 1, band.columns) - origin;
  }
  for_each_element<kBlocks>([&](int b, int e) {
    const int column = b * kBlock + e / 4 * 8 + e % 2;
    if (column < begin[row_half(e)] || column >= end[row_half(e)]) pairs[b][e] = hidden;
  });
}

/// The running statistics of a thread's two rows.
class Softmax {
 public:
  /// The weights are exp(scale * score), and `scale` is positive.
  DELTARELAY_DEVICE explicit Softmax(float scale) : factor_(scale * kLog2E) {}

  /// Turns scores into weights. Returns the factors that restate earlier results against the new maxima.
  template <int kBlocks>
  DELTARELAY_DEVICE RowValues absorb(Block (&scores)[kBlocks]) {
    float peaks[4] = {maximum_[0], scores[0][1], maximum_[1], scores[0][3]};
    for_each_element<kBlocks>([&](int b, int e) { peaks[e % 4] = fmaxf(peaks[e % 4], scores[b][e]); });
    RowValues references;
    RowValues shrink;
    DELTARELAY_UNROLL
    for (int half = 0; half < 2; ++half) {
      float peak = fmaxf(peaks[2 * half], peaks[2 * half + 1]);
      peak = fmaxf(peak, shuffle_xor(peak, 1));
      peak = fmaxf(peak, shuffle_xor(peak, 2));
      references[half] = peak == -kInfinity ? 0 : exponent_of(peak);
      shrink[half] = exp2_approx(exponent_of(maximum_[half]) - references[half]);
      maximum_[half] = peak;
      sum_[half] *= shrink[half];
    }
    for_each_element<kBlocks>([&](int b, int e) {
      scores[b][e] = exp2_approx(fmaf(scores[b][e], factor_, -references[row_half(e)]));
      sum_[row_half(e)] += scores[b][e];
    });
    return shrink;
  }

  /// Returns the factors that normalise the output.
  DELTARELAY_DEVICE RowValues finish() {
    sum_ = quad_sum(sum_);
    return {sum_[0] == 0 ? 0 : 1 / sum_[0], sum_[1] == 0 ? 0 : 1 / sum_[1]};
  }

  /// After `finish`. `scale` is the constructor's, and `row` the warp's first.
  DELTARELAY_DEVICE void store(const PassArguments& pass, float scale, const Band& band, int row, int head) const {
    DELTARELAY_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int own = row + block_row(2 * half);
      if (own < 0 || lane_index() % 4 != 0) continue;
      const float rounding = sum_[half] == 0 ? 0 : fmaf(maximum_[half], factor_, -exponent_of(maximum_[half]));
      pass.row_max.at(band.row_begin + own, head) = maximum_[half] * scale;
      pass.row_sum.at(band.row_begin + own, head) = sum_[half] * exp2_approx(-rounding);
    }
  }

 private:
  /// Rounded alike wherever it is used: the compiler would fuse a plain product into some sums and not others.
  [[nodiscard]] DELTARELAY_DEVICE float exponent_of(float score) const { return fmaf(score, factor_, 0); }

  float factor_;
  RowValues maximum_{-kInfinity, -kInfinity};
  RowValues sum_{0, 0};  // This thread's share, until `finish`.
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
                                       const Block (&grad_weights)[kBlocks], const Queries& queries) {
  DELTARELAY_UNROLL
  for (int b = 0; b < kBlocks; ++b) result[b] = round_to<E>(weights[b] * (grad_weights[b] - queries.dot(b)));
}

/// Lane t of a quad gives its word i to lane i, as that lane's word t.
DELTARELAY_DEVICE void transpose_quad(uint32_t (&words)[4]) {
  DELTARELAY_UNROLL
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool upper = (lane_index() & bit) != 0;
    DELTARELAY_UNROLL
    for (int low = 0; low < 4; ++low) {
      if ((low & bit) != 0) continue;
      const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[low | bit], bit);
      words[low] = upper ? received : words[low];
      words[low | bit] = upper ? words[low | bit] : received;
    }
  }
}

/// Writes result `which` from `first_column` on, times `factors`. `row` is the warp's first.
template <class E, int kBlocks>
DELTARELAY_DEVICE void store_result(const PassArguments& pass, int which, const Band& band, int row, int head,
                                    int first_column, const Block (&blocks)[kBlocks], const RowValues& factors) {
  const Rows& rows = pass.results[which];
  const int width = rows.width - first_column;
  DELTARELAY_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int own = row + block_row(2 * half);
    // The pair in the `group`-th eight columns.
    const auto pair = [&](int group) {
      const int e = group % 2 * 4 + 2 * half;
      return float2{blocks[group / 2][e] * factors[half], blocks[group / 2][e + 1] * factors[half]};
    };
    if (kIsFloat<E> || rows.dtype == DType::float32) {
      if (own < 0) continue;
      float* const place = row_of<float>(rows, band.row_begin + own, head) + first_column + block_column(0);
      DELTARELAY_UNROLL
      for (int group = 0; group < 2 * kBlocks; ++group) {
        if (8 * group >= width) break;
        if (pass.accumulate) {
          // No other thread adds here. Unlike a load and a store, these wait for nothing.
          atomicAdd(place + 8 * group, pair(group).x);
          atomicAdd(place + 8 * group + 1, pair(group).y);
        } else {
          *reinterpret_cast<float2*>(place + 8 * group) = pair(group);
        }
      }
    } else if constexpr (!kIsFloat<E>) {
      const int column = lane_index() % 4 * 8;
      E* const place = row_of<E>(rows, band.row_begin + max(own, 0), head) + first_column + column;
      DELTARELAY_UNROLL
      for (int group = 0; group < 2 * kBlocks; group += 4) {
        uint32_t words[4];
        DELTARELAY_UNROLL
        for (int i = 0; i < 4; ++i) words[i] = pack_pair<E>(pair(group + i).x, pair(group + i).y);
        transpose_quad(words);
        if (own >= 0 && 8 * group + column < width) {
          *reinterpret_cast<uint4*>(place + 8 * group) = {words[0], words[1], words[2], words[3]};
        }
      }
    }
  }
}

}  // namespace deltarelay::cuda::attention
