#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "deltarelay/communicator.h"
#include "plan/attention/attention_plan.h"
#include "plan/delta_rule/plan.h"
#include "plan/delta_rule/planners.h"
#include "plan/layout.h"

namespace deltarelay::parallel {

struct HeadSplit;

/// One rank's place in a layout, with everything that the layers of a step share.
struct Placement {
  std::shared_ptr<Communicator> communicator;
  int rank = 0;  ///< In the layout.
  Layout layout;
  Plans plans;  ///< Empty where the heads are split.
  Method method = Method::allgather;
  /// Rank r of the layout is rank `first_peer + r * peer_step` of the communicator.
  int first_peer = 0;
  int peer_step = 1;
  std::shared_ptr<const HeadSplit> head_split;

  [[nodiscard]] const Shard& shard() const { return layout.shards[rank]; }
};

/// With Ulysses, each rank of a group takes all of the group's tokens and a share of the heads.
struct HeadSplit {
  int degree = 1;
  std::vector<std::vector<Move>> moves;  ///< For each rank of this group, where its tokens go.
  Placement across_groups;
};

/// How a layout's states and keys travel.
struct Strategy {
  std::optional<Method> method;  ///< Absent to take the cheapest.
  int group_size = 1;
  int ulysses_degree = 1;
  std::optional<AttentionMethod> attention_method;
};

Placement make_placement(std::shared_ptr<Communicator> communicator, Layout layout, const Strategy& strategy);

}  // namespace deltarelay::parallel
