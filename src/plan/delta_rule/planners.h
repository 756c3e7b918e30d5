// The state methods. Each turns a layout into one rank's steps.
#pragma once

#include <cstdint>

#include "plan/delta_rule/plan.h"
#include "plan/delta_rule/plan_builder.h"
#include "plan/layout.h"

namespace deltarelay::parallel {

enum class Method : std::uint8_t { allgather, p2p, grouped_allgather_p2p, recursive_doubling };

/// Whether the method takes a chain that comes back to a rank, as in the zigzag layout.
constexpr bool serves_returning_chains(Method method) { return method == Method::allgather || method == Method::p2p; }

/// `group_size` counts only for `grouped_allgather_p2p`.
Plans make_plans(const Layout& layout, int rank, Method method, int group_size);

/// One all-gather of the summaries; each rank folds those that come before its pieces.
void plan_allgather(const Layout& layout, PlanBuilder& builder);

/// Summaries are shared within groups of consecutive ranks, and one state goes from group to group. With groups of one
/// rank this is a plain chain.
void plan_grouped(const Layout& layout, int group_size, PlanBuilder& builder);

/// A scan at distances 1, 2, 4 and so on. The backward is its adjoint, and sends no transition.
void plan_recursive_doubling(const Layout& layout, SavedSlots& saved, PlanBuilder& forward, PlanBuilder& backward);

}  // namespace deltarelay::parallel
