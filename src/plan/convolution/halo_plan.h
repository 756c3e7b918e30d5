// Which inputs of a convolution cross a cut. A piece's state has W columns, one for each token. Each column that a
// piece starts from is a column that some earlier piece ends with, however many pieces shorter than W lie between.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/layout.h"

namespace deltarelay::parallel {

/// One column on its way, as one of its two ends sees it.
struct HaloColumn {
  int peer = 0;
  std::int64_t column = 0;  ///< piece * W + the column within that piece's state.
};

/// Both lists are sorted by peer, and the two ends of a message agree on its order. A backward swaps them.
struct HaloPlan {
  std::vector<HaloColumn> exits;    ///< Columns of this rank's exit states that later pieces start from.
  std::vector<HaloColumn> entries;  ///< Columns of its entry states that earlier pieces end with.
};

HaloPlan plan_halo(const Layout& layout, int rank, int width);

}  // namespace deltarelay::parallel
