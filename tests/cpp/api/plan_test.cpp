#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <string>

#include "plan/delta_rule/planners.h"
#include "plan_walker.h"

namespace deltarelay::parallel {
namespace {

struct MethodCase {
  const char* name;
  Method method;
  int group_size = 1;
};

PlanWalker walker_for(const Layout& layout, const MethodCase& method) {
  std::vector<Plans> plans;
  plans.reserve(layout.shards.size());
  for (int rank = 0; rank < std::ssize(layout.shards); ++rank) {
    plans.push_back(make_plans(layout, rank, method.method, method.group_size));
  }
  return PlanWalker(std::move(plans));
}

/// Walks each document piece by piece.
std::map<std::pair<int, std::int64_t>, Matrix> sequential_entries(const Layout& layout, Direction direction) {
  std::map<std::pair<int, std::int64_t>, Matrix> entries;
  for (Chain chain : layout.chains) {
    if (direction == Direction::backward) std::ranges::reverse(chain);
    Matrix state{};
    for (std::size_t position = 0; position + 1 < chain.size(); ++position) {
      const PieceSummary summary = summary_of(chain[position]);
      state = direction == Direction::forward ? affine(summary.transition, state, summary.state)
                                              : affine(transposed(summary.transition), state, summary.gradient);
      entries[{chain[position + 1].rank, chain[position + 1].piece}] = state;
    }
  }
  return entries;
}

/// `parts` - 1 random cuts of [0, tokens], with both ends. Cuts may coincide.
std::vector<std::int64_t> random_boundaries(std::int64_t tokens, int parts, std::mt19937& random) {
  std::vector<std::int64_t> boundaries{0, tokens};
  for (int cut = 1; cut < parts; ++cut) boundaries.push_back(static_cast<std::int64_t>(random() % (tokens + 1)));
  std::ranges::sort(boundaries);
  return boundaries;
}

std::vector<std::int64_t> random_sizes(std::int64_t tokens, int ranks, std::mt19937& random) {
  const std::vector<std::int64_t> cuts = random_boundaries(tokens, ranks, random);
  std::vector<std::int64_t> sizes(ranks);
  for (int rank = 0; rank < ranks; ++rank) sizes[rank] = cuts[rank + 1] - cuts[rank];
  return sizes;
}

TEST(Overlap, ATransitionIsSavedWhileTheEntryStateTravels) {
  const Layout layout = contiguous_layout(std::vector<std::int64_t>{0, 80}, even_sizes(80, 8));
  const std::vector<Step> steps = make_plans(layout, 3, Method::p2p, 1).forward.steps;
  const auto first =
      std::ranges::find_if(steps, [](const Step& step) { return std::holds_alternative<Exchange>(step); });
  ASSERT_GT(std::get<Exchange>(*first).overlapped_steps, 0U);
  EXPECT_EQ(std::get<Copy>(first[1]).result.storage, Storage::saved);
}

class EveryMethod : public testing::TestWithParam<MethodCase> {
 protected:
  static void expect_right(const Layout& layout) {
    PlanWalker walker = walker_for(layout, GetParam());
    const auto forward_entries = sequential_entries(layout, Direction::forward);
    EXPECT_EQ(walker.walk(Direction::forward), forward_entries);
    EXPECT_EQ(walker.walk(Direction::backward), sequential_entries(layout, Direction::backward));
    EXPECT_EQ(walker.saved_entries, forward_entries);
    EXPECT_EQ(walker.unread, 0);
  }
};

TEST_P(EveryMethod, EachPieceGetsItsPredecessorsInOrderAndNothingIsWasted) {
  std::mt19937 random(1);
  for (int ranks = 1; ranks <= 17; ++ranks) {
    for (int trial = 0; trial < 40; ++trial) {
      SCOPED_TRACE(std::to_string(ranks) + " ranks, trial " + std::to_string(trial));
      const std::int64_t tokens = 1 + static_cast<std::int64_t>(random() % 100);
      expect_right(contiguous_layout(random_boundaries(tokens, 1 + trial % 8, random),
                                     trial % 3 == 0 ? even_sizes(tokens, ranks) : random_sizes(tokens, ranks, random)));
    }
  }
}

TEST_P(EveryMethod, ServesDocumentsThatAreAllCut) {
  std::mt19937 random(4);
  for (int ranks = 1; ranks <= 17; ++ranks) {
    for (int trial = 0; trial < 6; ++trial) {
      SCOPED_TRACE(std::to_string(ranks) + " ranks, trial " + std::to_string(trial));
      const std::vector<std::int64_t> boundaries = random_boundaries(100, 1 + trial, random);
      std::vector layouts{per_document_layout(boundaries, ranks, 0)};
      if (serves_returning_chains(GetParam().method)) {
        layouts.insert(layouts.end(), {zigzag_layout(boundaries, ranks), zigzag_row_layout(boundaries, ranks)});
      }
      for (const Layout& layout : layouts) {
        expect_right(layout);
        expect_right(repeated_layout(layout, 2));
        if (ranks % 2 == 0) expect_right(merged_layout(layout, 2).layout);
      }
      expect_right(per_document_layout(boundaries, ranks, 1));
    }
  }
}

TEST_P(EveryMethod, HoldFor1024Ranks) {
  std::mt19937 random(2);
  for (const int documents : {1, 7, 3000}) {
    expect_right(contiguous_layout(random_boundaries(1 << 20, documents, random), even_sizes(1 << 20, 1024)));
  }
}

TEST_P(EveryMethod, CutsOnDocumentBoundariesCostNoStep) {
  const Layout layout = contiguous_layout(std::vector<std::int64_t>{0, 4, 5, 8, 8, 12}, even_sizes(12, 3));
  for (int rank = 0; rank < 3; ++rank) {
    const Plans plans = make_plans(layout, rank, GetParam().method, GetParam().group_size);
    EXPECT_TRUE(plans.forward.steps.empty() && plans.backward.steps.empty());
  }
}

TEST_P(EveryMethod, DocumentsOnTwoRanksSendNoTransition) {
  PlanWalker walker =
      walker_for(contiguous_layout(std::vector<std::int64_t>{0, 6, 10, 16}, even_sizes(16, 4)), GetParam());
  walker.walk(Direction::forward);
  walker.walk(Direction::backward);
  EXPECT_EQ(walker.transitions_sent, 0);
  EXPECT_EQ(walker.messages, GetParam().method == Method::allgather ? 2 : 6);
}

INSTANTIATE_TEST_SUITE_P(Plans, EveryMethod,
                         testing::Values(MethodCase{"allgather", Method::allgather}, MethodCase{"p2p", Method::p2p},
                                         MethodCase{"groups_of_3", Method::grouped_allgather_p2p, 3},
                                         MethodCase{"groups_of_8", Method::grouped_allgather_p2p, 8},
                                         MethodCase{"recursive_doubling", Method::recursive_doubling}),
                         [](const auto& each) { return each.param.name; });

TEST(RecursiveDoubling, TheBackwardSendsNoTransition) {
  PlanWalker walker = walker_for(contiguous_layout(std::vector<std::int64_t>{0, 64}, even_sizes(64, 16)),
                                 {"", Method::recursive_doubling});
  walker.walk(Direction::forward);
  const std::int64_t forward_transitions = walker.transitions_sent;
  walker.walk(Direction::backward);
  EXPECT_GT(forward_transitions, 0);
  EXPECT_EQ(walker.transitions_sent, forward_transitions);
}

TEST(ContiguousLayout, PiecesTileEachDocument) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 300; ++trial) {
    const std::vector<std::int64_t> boundaries = random_boundaries(20, 1 + trial % 9, random);
    const Layout layout = contiguous_layout(boundaries, random_sizes(20 + trial % 4, 1 + trial % 7, random));
    std::int64_t document = 0;
    std::int64_t token = 0;
    for (const Shard& shard : layout.shards) {
      for (const Piece& piece : shard.pieces) {
        ASSERT_EQ(piece.document, document);
        EXPECT_EQ(piece.opens, token == boundaries[document]);
        if (piece.tokens.size() > 0) {
          EXPECT_EQ(shard.ranges[0].begin + piece.tokens.begin, token);
        }
        EXPECT_TRUE(piece.tokens.begin >= 0 && piece.tokens.end <= shard.tokens());
        token += piece.tokens.size();
        EXPECT_EQ(piece.closes, token == boundaries[document + 1]);
        document += piece.closes ? 1 : 0;
      }
    }
    EXPECT_EQ(document, layout.documents);
  }
}

}  // namespace
}  // namespace deltarelay::parallel
