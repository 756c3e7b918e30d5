// How rows travel between the ranks that hold tokens and those that work on them.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/layout.h"
#include "plan/token_set.h"

namespace deltarelay::parallel {

/// Rows of a tensor on this rank, whose other end is on `peer`. That may be this rank.
struct Parcel {
  int peer = 0;
  std::vector<Range> rows;
};

/// How the workers' tensors are filled from the shards. Results and gradients take the same way back.
struct Route {
  std::int64_t working_rows = 0;
  std::vector<Parcel> held;     ///< Rows of this rank's shard, by worker.
  std::vector<Parcel> working;  ///< Rows of this rank's working tensor, by holder.

  [[nodiscard]] bool stays_on(int rank) const;
};

/// Which rank holds each token. Every rank holds the decodes, so they never travel.
class Holders {
 public:
  explicit Holders(const Layout& layout);

  [[nodiscard]] std::int64_t decode_tokens() const { return decode_tokens_; }
  /// By rank, without the decodes.
  [[nodiscard]] const std::vector<TokenSet>& shards() const { return shards_; }

  /// A worker's end of a route.
  [[nodiscard]] Route route_into(const TokenSet& working) const;
  /// Adds the end of `rank` as a holder, for `workers` that all take the same tokens.
  void add_held(Route& route, int rank, Range workers, const TokenSet& working) const;

 private:
  std::int64_t decode_tokens_;
  std::vector<TokenSet> shards_;
  std::vector<Range> held_;   ///< The ranges of all shards, ascending.
  std::vector<int> holders_;  ///< The rank of each of those.
};

}  // namespace deltarelay::parallel
