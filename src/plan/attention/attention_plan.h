// An attention plan is one rank's transfers and kernel launches, as data. It depends on the layout and the band alone.
//
// Every rank is a holder of its shard, with all heads. It is also a worker: it takes its group's queries, with its own
// share of the heads, and meets their keys in rounds. Tokens go straight from holder to worker, and back.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "plan/balance.h"
#include "plan/routes.h"

namespace deltarelay::parallel {

enum class AttentionMethod : std::uint8_t { allgather, ring };

/// Segments that one kernel can take together. Their queries count from the start of `queries`.
struct AttentionLaunch {
  Range queries;
  std::vector<AttentionSegment> segments;
};

/// The first launch of the first round is always there, and spans all working queries.
struct AttentionRound {
  Route keys;
  std::vector<AttentionLaunch> forward;
  std::vector<AttentionLaunch> backward;
};

struct AttentionPlan {
  /// Leading tokens of the shard that need no other rank: the decodes, or all of it.
  AttentionLaunch in_place;
  Route queries;
  std::vector<AttentionRound> rounds;  ///< As many on every rank, or none where all is done in place.
  /// The first round reads only queries and keys of this rank's shard, so it can run while the others travel. The same
  /// on every rank.
  bool starts_locally = false;
};

/// What all ranks' plans have in common.
class AttentionPlanner {
 public:
  /// Groups of `degree` ranks split the heads. Without a method, it takes the ring where gathering needs much memory.
  AttentionPlanner(const Layout& layout, int degree, std::optional<AttentionMethod> method,
                   const AttentionWindow& window);

  [[nodiscard]] AttentionMethod method() const { return method_; }
  [[nodiscard]] AttentionPlan plan(int rank) const;

 private:
  void place_queries(const std::vector<TokenSet>& start);
  [[nodiscard]] TokenSet keys_of(const TokenSet& queries) const;
  [[nodiscard]] bool starts_locally() const { return degree_ == 1 && groups() > 1; }
  [[nodiscard]] int groups() const { return static_cast<int>(blocks_.size()); }
  [[nodiscard]] TokenSet keys_in_round(int group, int round) const;
  [[nodiscard]] Range members(int group) const { return shifted({0, degree_}, std::int64_t{group} * degree_); }
  [[nodiscard]] std::vector<AttentionSegment> segments(int group, int round, const TokenSet& keys) const;

  const Layout& layout_;
  int degree_;
  AttentionMethod method_ = AttentionMethod::allgather;
  PackedBand band_;
  Holders holders_;
  // By group: the keys that it starts with, its queries, and all the keys that those see.
  std::vector<TokenSet> blocks_;
  std::vector<TokenSet> queries_;
  std::vector<TokenSet> reads_;
  // Also by group: the keys of its first round, and those of its block that the second round takes.
  std::vector<TokenSet> first_keys_;
  std::vector<TokenSet> deferred_keys_;
  int extra_rounds_ = 0;  ///< A ring gives those a round of their own, so that no round has more than a block of keys.
};

}  // namespace deltarelay::parallel
