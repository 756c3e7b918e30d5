#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "deltarelay/context.h"
#include "interface/findings.h"
#include "parallel/placement.h"
#include "plan/attention/attention_plan.h"
#include "plan/sparse/sparse_plan.h"

namespace deltarelay::parallel {

/// What a context holds: a placement for one row of tokens, and for each size of dense batch that has been used.
/// Attention's plans are likewise made at the first use of each band, and sparse attention's at that of each reach.
class ContextState {
 public:
  ContextState(std::shared_ptr<Communicator> communicator, Layout layout, const Strategy& strategy);

  static const ContextState& of(const Context& context) { return *context.state_; }
  /// For the parts of a call that the ranks have compared as a whole.
  static Context without_comparisons(Context context) {
    context.options_.check_calls = context.options_.watch_calls = false;
    return context;
  }

  [[nodiscard]] const Placement& row() const { return row_; }
  /// The rows of a batch, back to back as one.
  [[nodiscard]] const Placement& batch(std::int64_t rows) const;
  [[nodiscard]] const AttentionPlan& attention(const AttentionWindow& window) const;
  [[nodiscard]] const SparsePlan& sparse(std::int64_t reach) const;
  [[nodiscard]] int ulysses_degree() const { return strategy_.ulysses_degree; }

  std::int64_t fingerprint = 0;  ///< Of what it was built from.
  // See ops/comparison.h.
  mutable std::atomic<std::int64_t> compared_calls = 0;
  mutable std::atomic<std::int64_t> next_forward = kUnknownTerm;

 private:
  Strategy strategy_;
  Placement row_;
  mutable std::mutex mutex_;
  mutable std::map<std::int64_t, Placement> batches_;
  mutable std::map<std::pair<std::int64_t, std::int64_t>, AttentionPlan> attention_plans_;
  mutable std::map<std::int64_t, SparsePlan> sparse_plans_;
};

}  // namespace deltarelay::parallel
