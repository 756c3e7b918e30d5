#include "parallel/forecast.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "parallel/forecast_checks.h"
#include "parallel/forecast_rates.h"

namespace deltarelay::parallel {
namespace {

/// Local work, and then one step that involves other ranks, if any is left.
struct Stage {
  double local_seconds = 0;
  Exchange exchange;
  std::optional<Extent> contribution;
};

std::vector<Stage> stages_of(const Plan& plan, const Costs& costs) {
  std::vector<Stage> stages(1);
  for (const Step& step : plan.steps) {
    Stage& stage = stages.back();
    if (const auto* copy = std::get_if<Copy>(&step)) {
      stage.local_seconds += costs.copy_seconds(copy->result.size);
    } else if (const auto* compose = std::get_if<Compose>(&step)) {
      const Extent size = compose->result.size;
      stage.local_seconds += compose->matrix ? costs.compose_seconds(size) : costs.copy_seconds(size);
    } else if (const auto* exchange = std::get_if<Exchange>(&step)) {
      stage.exchange = *exchange;
      stages.emplace_back();
    } else if (const auto* gather = std::get_if<AllGather>(&step)) {
      stage.contribution = gather->contribution.size;
      stages.emplace_back();
    }
  }
  return stages;
}

/// A message starts when both of its ends have reached it and their ports are free. A rank leaves an exchange when all
/// of its messages have arrived.
class Simulation {
 public:
  explicit Simulation(const Costs& costs) : costs_(costs) {}

  void add_rank(const Plan& plan, Extent saved) {
    ready_.push_back(static_cast<int>(ranks_.size()));
    ranks_.push_back({.stages = stages_of(plan, costs_)});
    result_.memory_bytes = std::max(result_.memory_bytes, costs_.bytes(plan.scratch + saved));
  }

  PassForecast run() {
    for (; !ready_.empty(); ready_.pop_front()) enter_stage(ready_.front());
    for (const Rank& rank : ranks_) {
      result_.seconds = std::max(result_.seconds, rank.left.seconds);
      result_.rounds = std::max(result_.rounds, rank.left.rounds);
    }
    return std::move(result_);
  }

 private:
  struct Moment {
    double seconds = 0;
    int rounds = 0;

    [[nodiscard]] Moment or_later(Moment other) const {
      return {std::max(seconds, other.seconds), std::max(rounds, other.rounds)};
    }
  };

  struct Rank {
    std::vector<Stage> stages;
    std::size_t next = 0;
    std::size_t open_messages = 0;
    Moment entered;
    Moment left;
    double sending_until = 0;
    double receiving_until = 0;
  };

  void enter_stage(int index) {
    Rank& rank = ranks_[index];
    const Stage& stage = rank.stages[rank.next++];
    if (stage.local_seconds > 0) {
      result_.activities.push_back({index, index, rank.left.seconds, rank.left.seconds + stage.local_seconds});
    }
    rank.left.seconds += stage.local_seconds;
    rank.entered = rank.left;
    if (stage.contribution && ++gathering_ == ranks_.size()) all_gather(*stage.contribution);
    rank.open_messages = stage.exchange.sends.size() + stage.exchange.receives.size();
    for (const Transfer& send : stage.exchange.sends) {
      if (unmatched_[{index, send.peer}]++ < 0) transfer(index, send.peer, send.region.size);
    }
    for (const Transfer& receive : stage.exchange.receives) {
      if (unmatched_[{receive.peer, index}]-- > 0) transfer(receive.peer, index, receive.region.size);
    }
  }

  void transfer(int from, int to, Extent size) {
    Rank& sender = ranks_[from];
    Rank& receiver = ranks_[to];
    const Wire& wire = costs_.wire(from, to);
    const Moment met = sender.entered.or_later(receiver.entered);
    const double begin = std::max({met.seconds, sender.sending_until, receiver.receiving_until});
    sender.sending_until = receiver.receiving_until = begin + costs_.bytes(size) / wire.bytes_per_second;
    const Moment arrival{sender.sending_until + wire.latency_seconds, met.rounds + 1};
    result_.activities.push_back({from, to, begin, arrival.seconds});
    result_.total_bytes += costs_.bytes(size);
    for (const int index : {from, to}) {
      ranks_[index].left = ranks_[index].left.or_later(arrival);
      if (--ranks_[index].open_messages == 0) ready_.push_back(index);
    }
  }

  void all_gather(Extent contribution) {
    const int count = static_cast<int>(std::exchange(gathering_, 0));
    Moment met;
    for (const Rank& rank : ranks_) met = met.or_later(rank.entered);
    const Moment done{met.seconds + costs_.all_gather_seconds(count, contribution), met.rounds + 1};
    result_.activities.push_back({-1, -1, met.seconds, done.seconds});
    result_.total_bytes += costs_.bytes(contribution) * count * (count - 1);
    for (int index = 0; index < count; ++index) {
      ranks_[index].left = done;
      ready_.push_back(index);
    }
  }

  const Costs& costs_;
  std::vector<Rank> ranks_;
  std::deque<int> ready_;
  std::map<std::pair<int, int>, int> unmatched_;  ///< By sender and receiver: posted sends less posted receives.
  std::size_t gathering_ = 0;
  PassForecast result_;
};

/// Turns one member's pass across the groups into that of all ranks. It trades q, k, v and the output, or their
/// gradients, in three exchanges.
PassForecast with_trades(PassForecast pass, const Layout& layout, int degree, const Costs& costs) {
  if (degree == 1) return pass;
  constexpr int kExchanges = 3;
  const std::int64_t per_token =
      2 * kTokenBytes * (costs.key_dim + costs.value_dim) * (costs.value_heads / degree) * (degree - 1);
  const std::int64_t busiest = std::ranges::max_element(layout.shards, {}, &Shard::tokens)->tokens();
  const Wire& wire = costs.ranks_per_node % degree == 0 ? costs.inside_node : costs.between_nodes;
  pass.rounds += kExchanges;
  pass.total_bytes = pass.total_bytes * degree + layout.tokens * per_token;
  pass.seconds += kExchanges * wire.latency_seconds + static_cast<double>(busiest * per_token) / wire.bytes_per_second;
  return pass;
}

}  // namespace

Forecast forecast(std::vector<std::int64_t> boundaries, int ranks, const ContextOptions& options, const Costs& costs) {
  const Checker check("plan");
  const Layout whole = layout_of(check, boundaries, ranks, options, costs);
  const Strategy strategy = checked_strategy(check, options, ranks);
  const int degree = strategy.ulysses_degree;
  check_heads(check, costs.value_heads, "ulysses_degree", degree);
  const Layout layout = degree == 1 ? whole : merged_layout(whole, degree).layout;
  // A context knows neither the model nor the cluster, so it chooses by the default costs.
  const Method automatic = cheapest_method(layout, Costs{}.across_groups(degree));
  const Method method = strategy.method.value_or(automatic);

  const Costs member_costs = costs.across_groups(degree);
  Simulation forward(member_costs);
  Simulation backward(member_costs);
  for (int rank = 0; rank < ranks / degree; ++rank) {
    const Plans plans = make_plans(layout, rank, method, strategy.group_size);
    forward.add_rank(plans.forward, plans.saved);
    backward.add_rank(plans.backward, plans.saved);
  }
  return {name_of(method), method == automatic, with_trades(forward.run(), whole, degree, costs),
          with_trades(backward.run(), whole, degree, costs)};
}

}  // namespace deltarelay::parallel
