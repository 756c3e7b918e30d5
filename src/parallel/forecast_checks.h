#pragma once

#include <cstdint>
#include <vector>

#include "parallel/options.h"
#include "plan/delta_rule/costs.h"

namespace deltarelay::parallel {

inline Layout layout_of(const Checker& check, std::vector<std::int64_t>& boundaries, int ranks,
                        const ContextOptions& options, const Costs& costs) {
  if (costs.ranks_per_node < 1) check.fail("ranks_per_node must be at least 1, got ", costs.ranks_per_node);
  check.ranks(ranks);
  const TensorView cu_seqlens = TensorView::contiguous(boundaries.data(), DType::int64, {}, {std::ssize(boundaries)});
  return checked_layout(check, options, check.boundaries({"cu_seqlens", cu_seqlens}), ranks);
}

inline void check_heads(const Checker& check, int heads, const char* name, int divisor) {
  if (divisor < 1 || heads < 1 || heads % divisor != 0)
    check.fail(name, " must divide the ", heads, " heads, got ", divisor);
}

}  // namespace deltarelay::parallel
