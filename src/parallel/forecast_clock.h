#pragma once

#include <algorithm>
#include <vector>

#include "plan/delta_rule/costs.h"

namespace deltarelay::parallel {

/// The time of each rank, through exchanges that run beside its kernels.
class RankClocks {
 public:
  RankClocks(int ranks, const Costs& costs) : costs_(costs), ranks_(ranks) {}

  /// These two add to the next exchange.
  void work(int rank, double seconds) { ranks_[rank].working += seconds; }
  void send(int from, int to, double bytes) {
    const double seconds = bytes / costs_.wire(from, to).bytes_per_second;
    ranks_[from].sending += seconds;
    ranks_[to].receiving += seconds;
    messages_.push_back({from, to});
  }

  /// A message starts when both ends have reached it, and shares their ports with their other messages. A rank goes on
  /// when its work is done and its messages have arrived.
  void exchange() {
    for (const auto [from, to] : messages_) {
      Rank& sender = ranks_[from];
      Rank& receiver = ranks_[to];
      const double arrival = std::max(sender.now, receiver.now) + std::max(sender.sending, receiver.receiving) +
                             costs_.wire(from, to).latency_seconds;
      for (Rank* rank : {&sender, &receiver}) rank->arrival = std::max(rank->arrival, arrival);
    }
    messages_.clear();
    for (Rank& rank : ranks_) rank = {std::max(rank.now + rank.working, rank.arrival), rank.worked + rank.working};
  }

  [[nodiscard]] double seconds() const { return std::ranges::max(ranks_, {}, &Rank::now).now; }
  /// Beyond the work of the busiest rank.
  [[nodiscard]] double waiting_seconds() const {
    return seconds() - std::ranges::max(ranks_, {}, &Rank::worked).worked;
  }

 private:
  struct Rank {
    double now = 0;
    double worked = 0;
    // Of the next exchange.
    double working = 0;
    double sending = 0;
    double receiving = 0;
    double arrival = 0;
  };

  struct Ends {
    int from = 0;
    int to = 0;
  };

  const Costs& costs_;
  std::vector<Rank> ranks_;
  std::vector<Ends> messages_;
};

}  // namespace deltarelay::parallel
