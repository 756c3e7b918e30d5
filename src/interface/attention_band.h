// A segment as the kernels of both back ends walk it: from the side of its queries, or from that of its keys.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "interface/attention_kernels.h"

namespace deltarelay {

enum class Side : std::uint8_t { queries, keys };

struct Interval {
  int begin = 0;
  int end = 0;

  [[nodiscard]] constexpr int size() const { return end - begin; }
  [[nodiscard]] constexpr bool empty() const { return end <= begin; }
};

/// Rows are the tokens of one side, and columns those of the other. Counted from the band's own starts, row i meets
/// column j where `lowest` <= j - i <= `highest`.
struct Band {
  int row_begin = 0;
  int rows = 0;
  int column_begin = 0;
  int columns = 0;
  int lowest = 0;
  int highest = 0;

  static constexpr Band of(const AttentionSegment& segment, Side side) {
    const auto bound = [&](std::int64_t offset) {
      return static_cast<int>(std::min(std::max(offset, -segment.queries), segment.keys));
    };
    const Band band{static_cast<int>(segment.query_begin),
                    static_cast<int>(segment.queries),
                    static_cast<int>(segment.key_begin),
                    static_cast<int>(segment.keys),
                    bound(segment.lowest),
                    bound(segment.highest)};
    return side == Side::queries ? band : band.transposed();
  }

  [[nodiscard]] constexpr Band transposed() const {
    return {column_begin, columns, row_begin, rows, -highest, -lowest};
  }

  /// The columns that any of these rows meets.
  [[nodiscard]] constexpr Interval columns_of(Interval some) const {
    if (lowest > highest || some.empty()) return {};
    const Interval met{std::max(some.begin + lowest, 0), std::min(some.end + highest, columns)};
    return met.empty() ? Interval{} : met;
  }

  /// The columns that all of these rows meet. It may be empty, with its ends in either order.
  [[nodiscard]] constexpr Interval common_columns(Interval some) const {
    return {std::max(some.end - 1 + lowest, 0), std::min(some.begin + highest + 1, columns)};
  }
};

/// The segments in the order of one side's tokens, and bands without columns for the tokens between and after them.
std::vector<Band> covering_bands(const AttentionProblem& problem, Side side);

}  // namespace deltarelay
