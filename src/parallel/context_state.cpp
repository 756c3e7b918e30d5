#include "parallel/context_state.h"

namespace deltarelay::parallel {

ContextState::ContextState(std::shared_ptr<Communicator> communicator, Layout layout, const Strategy& strategy)
    : strategy_(strategy), row_(make_placement(std::move(communicator), std::move(layout), strategy)) {
  strategy_.method = row_.method;
}

const Placement& ContextState::batch(std::int64_t rows) const {
  if (rows == 1) return row_;
  const std::lock_guard lock(mutex_);
  if (!batches_.contains(rows)) {
    batches_.emplace(rows, make_placement(row_.communicator, repeated_layout(row_.layout, rows), strategy_));
  }
  return batches_.at(rows);
}

const AttentionPlan& ContextState::attention(const AttentionWindow& window) const {
  const std::pair band(window.lowest, window.highest);
  const std::lock_guard lock(mutex_);
  if (!attention_plans_.contains(band)) {
    const AttentionPlanner planner(row_.layout, strategy_.ulysses_degree, strategy_.attention_method, window);
    attention_plans_.emplace(band, planner.plan(row_.rank));
  }
  return attention_plans_.at(band);
}

const SparsePlan& ContextState::sparse(std::int64_t reach) const {
  const std::lock_guard lock(mutex_);
  if (!sparse_plans_.contains(reach)) sparse_plans_.emplace(reach, SparsePlanner(row_.layout, reach).plan(row_.rank));
  return sparse_plans_.at(reach);
}

}  // namespace deltarelay::parallel
