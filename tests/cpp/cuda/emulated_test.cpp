// The suite on the CUDA kernels, run by the emulator.
#include <gtest/gtest.h>

#include "cuda/backend.h"
#include "machine.h"
#include "suite/kernel_test.h"

namespace deltarelay::testing {
namespace {

Backend emulated(const char* name, cuda::KernelFamily family) {
  emulator::set_device(9, 6);
  return {.name = name,
          .delta_rule = &cuda::delta_rule_kernels(family),
          .tensor = &cuda::tensor_kernels(),
          .small_sizes_only = true,
          .sixteen_bit_operands = true};
}

INSTANTIATE_TEST_SUITE_P(Emulated, KernelTest,
                         ::testing::Values(emulated("general", cuda::KernelFamily::general),
                                           emulated("fastest", cuda::KernelFamily::fastest)),
                         ::testing::PrintToStringParamName());

/// Long enough to be cut into ranges, and to fade.
class RangeTest : public KernelTest {
 protected:
  static void expect_both_rules_match(Case test) {
    for (const Rule rule : kRules) {
      test.rule = rule;
      EXPECT_TRUE(matches_reference(test));
    }
  }
};

Case over_several_ranges(Rule rule, Regime regime) {
  return {.rule = rule,
          .lengths = {1024},
          .regime = regime,
          .dtype = DType::bfloat16,
          .allow_fade = true,
          .initial_state = false,
          .summaries = true};
}

TEST_P(RangeTest, EveryRegimeOverSeveralRanges) {
  for (const Regime regime : kRegimes) {
    for (const Rule rule : kRules) {
      if (rule == Rule::gdn && regime == Regime::aligned) continue;  // The next test has it.
      EXPECT_TRUE(matches_reference(over_several_ranges(rule, regime)));
    }
  }
}

/// A known failure, which performance.md describes. Every other result keeps its limit.
TEST_P(RangeTest, GdnMissesTheLimitOfItsGateOnAlignedKeys) {
  const Case test = over_several_ranges(Rule::gdn, Regime::aligned);
  Errors errors = run_case(backend(), test);
  SCOPED_TRACE(describe(backend(), test, errors));
  const double limit = error_limit(backend(), test, "grad_g");
  EXPECT_GT(errors.at("grad_g"), limit) << "it is mended, so return this case to the test above";
  EXPECT_LE(errors.at("grad_g"), 1.1 * limit);
  errors.erase("grad_g");
  EXPECT_TRUE(within_limits(backend(), test, errors));
}

TEST_P(RangeTest, Float16KeepsThatLimitWithRoomToSpare) {
  const Case test{.lengths = {200}, .regime = Regime::aligned, .dtype = DType::float16};
  EXPECT_LE(run_case(backend(), test).at("grad_g"), error_limit(backend(), test, "grad_g") / 4);
}

TEST_P(RangeTest, CutsFallAnywhereInPackedDocuments) {
  expect_both_rules_match({.lengths = {70, 0, 700, 1, 192, 333},
                           .padding_before = 3,
                           .padding_after = 70,
                           .value_heads = 2,
                           .dtype = DType::float16,
                           .normalize_qk = true,
                           .gate = GateActivation::softplus,
                           .summaries = true});
}

TEST_P(RangeTest, UncutDocumentsShareRanges) {
  expect_both_rules_match({.lengths = {70, 0, 300, 1, 64, 0},
                           .padding_before = 65,
                           .dtype = DType::bfloat16,
                           .batch_invariant = true,
                           .summaries = true});
}

// The fifth row begins a slot after a cut, which thus falls within the fourth.
TEST_P(RangeTest, EachRangeTakesWholeRowsOfABatch) {
  expect_both_rules_match({.lengths = std::vector<std::int64_t>(6, 210),
                           .packed = false,
                           .key_dim = 64,
                           .value_dim = 64,
                           .dtype = DType::bfloat16,
                           .summaries = true});
}

TEST_P(RangeTest, ADocumentIsCutAtItsOwnSegments) {
  if (GetParam().name != std::string("general")) GTEST_SKIP() << "both would take the general kernels";
  const Case test{.lengths = {70, 0, 4200, 1, 30},
                  .padding_before = 65,
                  .padding_after = 9,
                  .key_dim = 16,
                  .value_dim = 16,
                  .dtype = DType::bfloat16,
                  .batch_invariant = true,
                  .summaries = true};
  EXPECT_TRUE(matches_reference(test));
}

TEST_P(RangeTest, ASummaryServesThePassAfterIt) {
  if (GetParam().name != std::string("fastest")) GTEST_SKIP() << "only the Hopper kernels share summaries";
  for (const std::int64_t document : {0, 2}) {
    expect_both_rules_match({.lengths = {document == 0 ? 650 : 20, 90, document == 0 ? 20 : 650},
                             .dtype = DType::bfloat16,
                             .summaries = true,
                             .shared_document = document});
  }
  expect_both_rules_match({.lengths = {760, 20},
                           .regime = Regime::steep,
                           .dtype = DType::bfloat16,
                           .allow_fade = true,
                           .summaries = true,
                           .shared_document = 1});
}

// The fold looks for a chain's end among 32 links at a time.
TEST_P(RangeTest, AChainOfManyLinks) {
  if (GetParam().name != std::string("general")) GTEST_SKIP() << "both would take the general kernels";
  emulator::set_device(9, 18);
  EXPECT_TRUE(matches_reference({.lengths = {9300},
                                 .key_dim = 32,
                                 .value_dim = 16,
                                 .regime = Regime::persistent,
                                 .dtype = DType::bfloat16,
                                 .summaries = true}));
  emulator::set_device(9, 6);
}

TEST_P(RangeTest, Float32OverSeveralRanges) {
  expect_both_rules_match({.lengths = {1000}, .key_dim = 80, .value_dim = 24, .summaries = true});
}

INSTANTIATE_TEST_SUITE_P(Emulated, RangeTest,
                         ::testing::Values(emulated("general", cuda::KernelFamily::general),
                                           emulated("fastest", cuda::KernelFamily::fastest)),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace deltarelay::testing
