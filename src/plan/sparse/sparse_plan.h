// One rank's transfers and segments for a pass of sparse attention. No rank knows in advance which keys a query
// chooses, so a worker fetches each of its documents from the start up to its last query there.
#pragma once

#include <cstdint>
#include <vector>

#include "interface/sparse_kernels.h"
#include "plan/balance.h"
#include "plan/routes.h"

namespace deltarelay::parallel {

struct SparsePlan {
  /// Leading tokens of the shard that need no other rank: the decodes, or all of it.
  std::int64_t tokens_in_place = 0;
  std::vector<SparseSegment> in_place;

  // For the other tokens.
  Route queries;
  Route keys;
  std::vector<SparseSegment> segments;  ///< In the worker's rows.
  /// The most keys that any worker fetches, in units of the largest shard and rounded up. The same on every rank.
  std::int64_t fetched_shards = 1;

  [[nodiscard]] bool is_all_in_place() const { return queries.held.empty() && queries.working.empty(); }
  /// In how many equal parts attention takes its key heads, so that a part of the fetched keys is not much larger than
  /// a shard.
  [[nodiscard]] int rounds(int key_heads) const;
};

/// What all ranks' plans have in common.
class SparsePlanner {
 public:
  /// A query's work follows the keys before it, up to `reach` of them. Busy ranks lend queries to even that out.
  SparsePlanner(const Layout& layout, std::int64_t reach);

  [[nodiscard]] SparsePlan plan(int rank) const;
  // The pairs of a query and a key within reach: of the queries that a rank holds, and of those that it works on.
  [[nodiscard]] std::int64_t held_area(int rank) const { return band_.area(holders_.shards()[rank]); }
  [[nodiscard]] std::int64_t area(int rank) const { return band_.area(queries_[rank]); }

 private:
  const Layout& layout_;
  PackedBand band_;
  Holders holders_;
  std::vector<TokenSet> queries_;  ///< By worker.
  std::vector<TokenSet> keys_;     ///< Likewise.
};

}  // namespace deltarelay::parallel
