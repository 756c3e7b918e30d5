#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/threads.h"
#include "interface/row_offsets.h"

namespace deltarelay::cpu {

/// Cuts the rows of a tensor [..., columns] into tasks. They do not depend on the threads, so neither does a sum.
class RowTiles {
 public:
  explicit RowTiles(const TensorView& model)
      : rows_(model.elements() / column_count(model)),
        rows_each_(std::max(divide_up(kFewestElements, column_count(model)), divide_up(rows_, kMostTiles))) {}

  [[nodiscard]] std::int64_t count() const { return divide_up(rows_, rows_each_); }

  /// Calls `work(tile, row)` for every row, in order within a tile.
  template <class Work>
  void for_each_row(int requested_threads, Work work) const {
    parallel_for(count(), thread_count(requested_threads), [&](std::int64_t tile, int /*thread*/) {
      const std::int64_t end = std::min(rows_, (tile + 1) * rows_each_);
      for (std::int64_t row = tile * rows_each_; row < end; ++row) work(tile, row);
    });
  }

 private:
  static constexpr std::int64_t kFewestElements = 16'384;
  static constexpr std::int64_t kMostTiles = 512;

  std::int64_t rows_;
  std::int64_t rows_each_;
};

}  // namespace deltarelay::cpu
