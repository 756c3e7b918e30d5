#include "plan/delta_rule/planners.h"

namespace deltarelay::parallel {

Plans make_plans(const Layout& layout, int rank, Method method, int group_size) {
  SavedSlots saved;
  PlanBuilder forward(rank, Direction::forward, saved);
  PlanBuilder backward(rank, Direction::backward, saved);
  if (method == Method::recursive_doubling) {
    plan_recursive_doubling(layout, saved, forward, backward);
  } else {
    for (PlanBuilder* builder : {&forward, &backward}) {
      if (method == Method::allgather) {
        plan_allgather(layout, *builder);
      } else {
        plan_grouped(layout, method == Method::p2p ? 1 : group_size, *builder);
      }
    }
  }

  Plans plans{.forward = forward.finish(), .backward = backward.finish()};
  for (const Entry& entry : plans.forward.entries) {
    const Region kept = saved.take(kState);
    plans.forward.steps.emplace_back(Copy{kept, entry.state});
    plans.saved_entries.push_back({entry.piece, kept});
  }
  plans.saved = saved.used;
  return plans;
}

}  // namespace deltarelay::parallel
