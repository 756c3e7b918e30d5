#include "parallel/schedule.h"

#include <algorithm>
#include <utility>

#include "comm/all_gather.h"
#include "plan/delta_rule/costs.h"

namespace deltarelay::parallel {
namespace {

void plan(Schedule& schedule, const Strategy& strategy) {
  const Costs costs = Costs{}.across_groups(strategy.ulysses_degree);
  schedule.method = strategy.method ? *strategy.method : cheapest_method(schedule.layout, costs);
  schedule.plans = make_plans(schedule.layout, schedule.rank, schedule.method, strategy.group_size);
}

Schedule make_schedule(std::shared_ptr<Communicator> communicator, Layout layout, const Strategy& strategy) {
  const int rank = communicator->rank();
  const int degree = strategy.ulysses_degree;
  Schedule schedule{.communicator = std::move(communicator), .rank = rank, .layout = std::move(layout)};
  if (degree == 1) {
    plan(schedule, strategy);
    return schedule;
  }
  MergedLayout merged = merged_layout(schedule.layout, degree);
  const auto first_of_group = merged.moves.begin() + (rank - rank % degree);
  HeadSplit split{.degree = degree,
                  .moves = {first_of_group, first_of_group + degree},
                  .across_groups = {.communicator = schedule.communicator,
                                    .rank = rank / degree,
                                    .layout = std::move(merged.layout),
                                    .first_peer = rank % degree,
                                    .peer_step = degree}};
  plan(split.across_groups, strategy);
  schedule.method = split.across_groups.method;
  schedule.head_split = std::make_shared<const HeadSplit>(std::move(split));
  return schedule;
}

/// Copies what the rank sends to itself, and addresses the rest. Returns whether anything is left to transfer.
bool prepare(const Schedule& schedule, std::vector<Message>& sends, std::vector<Message>& receives,
             Launcher& launcher) {
  if (!launcher.live()) return false;
  const auto is_local = [&](const Message& message) { return message.peer == schedule.rank; };
  auto receive = receives.begin();
  for (const Message& send : sends) {
    if (!is_local(send)) continue;
    receive = std::find_if(receive, receives.end(), is_local);
    launcher.copy(receive++->bytes, send.bytes);
  }
  for (std::vector<Message>* messages : {&sends, &receives}) {
    std::erase_if(*messages, [&](const Message& each) { return is_local(each) || each.bytes.elements() == 0; });
    for (Message& each : *messages) each.peer = schedule.first_peer + each.peer * schedule.peer_step;
  }
  return !sends.empty() || !receives.empty();
}

}  // namespace

Schedules::Schedules(std::shared_ptr<Communicator> communicator, Layout layout, const Strategy& strategy)
    : strategy_(strategy), row_(make_schedule(std::move(communicator), std::move(layout), strategy)) {
  strategy_.method = row_.method;
}

const Schedule& Schedules::batch(std::int64_t rows) const {
  if (rows == 1) return row_;
  const std::lock_guard lock(mutex_);
  if (!batches_.contains(rows)) {
    batches_.emplace(rows, make_schedule(row_.communicator, repeated_layout(row_.layout, rows), strategy_));
  }
  return batches_.at(rows);
}

const AttentionPlan& Schedules::attention(const AttentionWindow& window) const {
  const std::pair band(window.lowest, window.highest);
  const std::lock_guard lock(mutex_);
  if (!attention_plans_.contains(band)) {
    const AttentionPlanner planner(row_.layout, strategy_.ulysses_degree, strategy_.attention_method, window);
    attention_plans_.emplace(band, planner.plan(row_.rank));
  }
  return attention_plans_.at(band);
}

void exchange(const Schedule& schedule, std::vector<Message> sends, std::vector<Message> receives, Launcher& launcher) {
  if (prepare(schedule, sends, receives, launcher)) schedule.communicator->exchange(sends, receives, launcher.stream());
}

Communicator::Finish start_exchange(const Schedule& schedule, std::vector<Message> sends, std::vector<Message> receives,
                                    Launcher& launcher) {
  if (!prepare(schedule, sends, receives, launcher)) return [] {};
  return schedule.communicator->start_exchange(sends, receives, launcher.stream());
}

void all_gather(const Schedule& schedule, const TensorView& gathered, const TensorView& contribution,
                Launcher& launcher) {
  if (!launcher.live()) return;
  if (schedule.peer_step == 1) return schedule.communicator->all_gather(gathered, contribution, launcher.stream());
  // The communicator's own all-gather would involve ranks outside the layout.
  const AllGatherMessages messages(gathered, contribution, static_cast<int>(schedule.layout.shards.size()));
  exchange(schedule, messages.sends, messages.receives, launcher);
}

}  // namespace deltarelay::parallel
