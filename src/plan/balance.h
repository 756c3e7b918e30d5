// The work that a band mask leaves on packed documents, and how it is evened out.
#pragma once

#include <cstdint>
#include <vector>

#include "interface/attention_kernels.h"
#include "plan/layout.h"
#include "plan/token_set.h"

namespace deltarelay::parallel {

/// Query i sees the keys j of its document where `lowest` <= j - i <= `highest`, all counted globally.
class PackedBand {
 public:
  /// Consecutive tokens of one document.
  struct Run {
    Range tokens;
    Range document;
  };

  PackedBand(const Layout& layout, const AttentionWindow& window);

  /// Leaves out the padding.
  [[nodiscard]] std::vector<Run> runs_of(const TokenSet& tokens) const;
  /// The keys that any of these queries sees.
  [[nodiscard]] Range keys_of(const Run& queries) const;
  /// The queries that see any of these keys.
  [[nodiscard]] Range queries_of(const Run& keys) const;
  /// The pairs that the mask shows.
  [[nodiscard]] std::int64_t area(const Run& queries) const;
  [[nodiscard]] std::int64_t area(const TokenSet& queries) const;

  [[nodiscard]] const AttentionWindow& window() const { return window_; }
  [[nodiscard]] Range document(std::int64_t index) const { return documents_[index]; }

 private:
  AttentionWindow window_;
  std::vector<Range> documents_;
};

std::int64_t area_of(const AttentionSegment& segment);

/// The tokens of each group of `degree` ranks, after mirror pieces of each lopsided document have swapped halves. Any
/// two groups then have about the same work on each other.
std::vector<TokenSet> folded(const Layout& layout, int degree, const PackedBand& band, std::vector<TokenSet> groups);

/// Whether the busiest has so much more area than the mean that it should lend.
bool is_uneven(const PackedBand& band, const std::vector<TokenSet>& queries);

/// Each worker's queries, after the busy have lent their costliest to the idle.
std::vector<TokenSet> after_lending(const PackedBand& band, std::vector<TokenSet> queries);

}  // namespace deltarelay::parallel
