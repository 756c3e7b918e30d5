// The forward's softmax over a warp's 16 rows, one row of blocks at a time.
#pragma once

#include <cmath>

#include "cuda/attention/arguments.h"
#include "cuda/attention/fragments.cuh"

namespace deltarelay::cuda::attention {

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

}  // namespace deltarelay::cuda::attention
