// Merges two results by their statistics.
#pragma once

#include "cpu/attention/blocks.h"

namespace deltarelay::cpu::DELTARELAY_TARGET::softmax {

inline void merge(const AttentionMerge& params, std::int64_t first_row, int rows, std::int64_t head) {
  const AttentionResult* const parts[2] = {&params.first, &params.second};
  Line maxima[2] = {};
  Line shares[2] = {};
  static_assert(tiles_for(kMaxAttentionDim) <= kMaxTiles);
  Tile tiles[2][kMaxTiles];
  const int columns = tiles_for(static_cast<int>(params.first.output.shape[2]));
  const Matrix outputs[2] = {{tiles[0], 1, columns}, {tiles[1], 1, columns}};
  for (int part = 0; part < 2; ++part) {
    load_matrix(outputs[part], rows_of(parts[part]->output, first_row, {0, rows}, head));
    for (int row = 0; row < rows; ++row) {
      maxima[part].at[row] = statistic(parts[part]->row_max, first_row + row, head);
      shares[part].at[row] = statistic(parts[part]->row_sum, first_row + row, head);
    }
  }

  Line maximum;
  Line sum;
  for_each_vector(1, [&](int /*tile*/, int row) {
    const Vector first = load(&maxima[0].at[row]);
    const Vector second = load(&maxima[1].at[row]);
    const Vector larger = first > second ? first : second;
    const Vector reference = larger == -kInfinity ? Vector{} : larger;
    const Vector weights[2] = {load(&shares[0].at[row]) * exponential(first - reference),
                               load(&shares[1].at[row]) * exponential(second - reference)};
    const Vector total = weights[0] + weights[1];
    store(&maximum.at[row], larger);
    store(&sum.at[row], total);
    for (int part = 0; part < 2; ++part) store(&shares[part].at[row], total == 0.0F ? Vector{} : weights[part] / total);
  });

  for (int part = 0; part < 2; ++part) scale_rows(outputs[part], outputs[part], shares[part]);
  add(outputs[0], outputs[1]);
  store_matrix(rows_of(params.merged.output, first_row, {0, rows}, head), outputs[0]);
  for (int row = 0; row < rows; ++row) {
    statistic(params.merged.row_max, first_row + row, head) = maximum.at[row];
    statistic(params.merged.row_sum, first_row + row, head) = sum.at[row];
  }
}

}  // namespace deltarelay::cpu::DELTARELAY_TARGET::softmax
