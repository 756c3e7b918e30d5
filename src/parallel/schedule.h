#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "deltarelay/communicator.h"
#include "launch/launcher.h"
#include "plan/attention/attention_plan.h"
#include "plan/delta_rule/plan.h"
#include "plan/delta_rule/planners.h"
#include "plan/layout.h"

namespace deltarelay::parallel {

struct HeadSplit;

/// One rank's view of a layout, with everything that the layers of a step share.
struct Schedule {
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
  Schedule across_groups;
};

/// How a layout's states and keys travel.
struct Strategy {
  std::optional<Method> method;  ///< Absent to take the cheapest.
  int group_size = 1;
  int ulysses_degree = 1;
  std::optional<AttentionMethod> attention_method;
};

/// What a context holds: a schedule for one row of tokens, and for each size of dense batch that has been used.
/// Attention's plans are likewise made at the first use of each band.
class Schedules {
 public:
  Schedules(std::shared_ptr<Communicator> communicator, Layout layout, const Strategy& strategy);

  static const Schedules& of(const Context& context) { return *context.schedules_; }

  [[nodiscard]] const Schedule& row() const { return row_; }
  /// The rows of a batch, back to back as one.
  [[nodiscard]] const Schedule& batch(std::int64_t rows) const;
  [[nodiscard]] const AttentionPlan& attention(const AttentionWindow& window) const;
  [[nodiscard]] int ulysses_degree() const { return strategy_.ulysses_degree; }

  mutable std::atomic<std::int64_t> compared_calls = 0;  ///< See ops/comparison.h.

 private:
  Strategy strategy_;
  Schedule row_;
  mutable std::mutex mutex_;
  mutable std::map<std::int64_t, Schedule> batches_;
  mutable std::map<std::pair<std::int64_t, std::int64_t>, AttentionPlan> attention_plans_;
};

/// A contiguous view as the bytes that a communicator takes.
inline TensorView as_bytes(const TensorView& view) {
  return TensorView::contiguous(view.data, DType::uint8, view.device, {view.elements() * element_bytes(view.dtype)});
}

// The communicator's operations, among the ranks of the layout. A message may be empty, or go from a rank to itself.
void exchange(const Schedule& schedule, std::vector<Message> sends, std::vector<Message> receives, Launcher& launcher);
[[nodiscard]] Communicator::Finish start_exchange(const Schedule& schedule, std::vector<Message> sends,
                                                  std::vector<Message> receives, Launcher& launcher);
void all_gather(const Schedule& schedule, const TensorView& gathered, const TensorView& contribution,
                Launcher& launcher);

}  // namespace deltarelay::parallel
