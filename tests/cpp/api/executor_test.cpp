// The executor assumes no particular layout. Here one rank holds several pieces of each document.
#include "parallel/delta_rule/executor.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "plan/delta_rule/planners.h"
#include "test_memory.h"

namespace deltarelay::parallel {
namespace {

constexpr std::int64_t kTokens = 30;
constexpr std::int64_t kDocuments = 3;
constexpr int kSize = 4;

struct SingleRank final : Communicator {
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }
  void all_gather(const TensorView& gathered, const TensorView& contribution, void* /*stream*/) override {
    std::memcpy(gathered.data, contribution.data, contribution.elements());
  }
  void exchange(std::span<const Message> /*sends*/, std::span<const Message> /*receives*/, void* /*stream*/) override {
    FAIL() << "one rank has nobody to exchange with";
  }
};

/// Three documents of ten tokens, each cut into equal pieces.
Placement placement_with(std::int64_t pieces_per_document) {
  Layout layout{.documents = kDocuments, .tokens = kTokens, .shards = {{.ranges = {{0, kTokens}}}}};
  std::vector<Piece>& pieces = layout.shards[0].pieces;
  const std::int64_t length = kTokens / kDocuments / pieces_per_document;
  for (std::int64_t document = 0; document < kDocuments; ++document) {
    Chain chain;
    for (std::int64_t index = 0; index < pieces_per_document; ++index) {
      const std::int64_t begin = std::ssize(pieces) * length;
      chain.push_back({0, std::ssize(pieces)});
      pieces.push_back({document, {begin, begin + length}, index == 0, index + 1 == pieces_per_document});
    }
    if (chain.size() > 1) layout.chains.push_back(chain);
  }
  return {std::make_shared<SingleRank>(), 0, layout, make_plans(layout, 0, Method::allgather, 1)};
}

template <class Params>
void launch(const Placement& placement, const Params& params, Memory& memory) {
  const Checker check("test");
  const Argument model{"k", params.problem.k};
  const auto steps = [&](Launcher& launcher) { execute(placement, params, launcher); };
  Launcher::launch(check, model, {memory.buffer(Launcher::workspace_bytes(check, model, 0, steps))}, steps);
}

/// The output, the final state and some gradients, one after another.
std::vector<float> results_of(const Placement& placement) {
  Memory memory;
  std::mt19937 generator(1);
  const auto random = [&](std::initializer_list<std::int64_t> shape, float low, float high) {
    const TensorView view = memory.tensor(shape);
    std::generate_n(static_cast<float*>(view.data), view.elements(),
                    [&] { return std::uniform_real_distribution(low, high)(generator); });
    return view;
  };
  const auto tokens = [&] { return random({1, kTokens, 1, kSize}, -0.5, 0.5); };
  const auto states = [&] { return StateRows{random({kDocuments, 1, kSize, kSize}, -1, 1)}; };

  std::vector<std::int64_t> boundaries = placement.shard().boundaries();
  const DeltaRuleProblem problem{
      .decay_per_channel = true,
      .batch = 1,
      .tokens = kTokens,
      .documents = std::ssize(boundaries) - 1,
      .key_heads = 1,
      .value_heads = 1,
      .key_dim = kSize,
      .value_dim = kSize,
      .q = tokens(),
      .k = tokens(),
      .v = tokens(),
      .g = random({1, kTokens, 1, kSize}, -0.05, 0),
      .beta = random({1, kTokens, 1}, 0, 1),
      .cu_seqlens = TensorView::contiguous(boundaries.data(), DType::int64, {}, {std::ssize(boundaries)})};
  const std::size_t kernel_bytes = backend_for(Checker("test"), {"k", problem.k}).delta_rule.saved_bytes(problem);
  const DeltaRuleForwardParams forward{.problem = problem,
                                       .initial_state = states(),
                                       .output = tokens(),
                                       .final_state = states(),
                                       .save_for_backward = true,
                                       .saved = memory.buffer(saved_slot_bytes(placement, problem) + kernel_bytes)};
  const DeltaRuleBackwardParams backward{.problem = problem,
                                         .initial_state = forward.initial_state,
                                         .saved = forward.saved,
                                         .grad_output = tokens(),
                                         .grad_final_state = states(),
                                         .grad_q = tokens(),
                                         .grad_k = tokens(),
                                         .grad_v = tokens(),
                                         .grad_g = tokens(),
                                         .grad_beta = memory.tensor({1, kTokens, 1}),
                                         .grad_initial_state = states()};
  launch(placement, forward, memory);
  launch(placement, backward, memory);

  std::vector<float> results;
  for (const TensorView& view :
       {forward.output, forward.final_state.rows, backward.grad_k, backward.grad_g, backward.grad_initial_state.rows}) {
    std::ranges::copy(values_of(view), std::back_inserter(results));
  }
  return results;
}

TEST(Executor, SeveralPiecesOfADocumentOnOneRankEqualTheWholeDocument) {
  const std::vector<float> want = results_of(placement_with(1));
  expect_near(results_of(placement_with(2)), want);
  expect_near(results_of(placement_with(5)), want);
}

}  // namespace
}  // namespace deltarelay::parallel
