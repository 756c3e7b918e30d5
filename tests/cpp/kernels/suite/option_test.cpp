// Each option changes the reference's results by far more than the limits, so a kernel that ignores it fails.
#include "suite/kernel_test.h"
#include "support/reference.h"

namespace deltarelay::testing {
namespace {

Case base_case() { return {.lengths = {70, 9}, .value_heads = 2, .key_dim = 32, .value_dim = 48, .summaries = true}; }

TEST_P(KernelTest, Scale) {
  for (const float scale : {-1.5F, 0.0F}) {
    Case test = base_case();
    test.scale = scale;
    expect_variants_match(test);
  }
}

TEST_P(KernelTest, NormalisedQueriesAndKeys) {
  Case test = base_case();
  test.normalize_qk = true;
  expect_variants_match(test);
}

TEST_P(KernelTest, BetaSigmoid) {
  for (const int multiple : {1, 2}) {
    Case test = base_case();
    test.lengths[1] += multiple;
    test.regime = Regime::typical;
    test.beta_sigmoid_scale = static_cast<float>(multiple);
    expect_variants_match(test);
  }
}

TEST_P(KernelTest, GateActivations) {
  for (const GateActivation gate : {GateActivation::softplus, GateActivation::bounded}) {
    for (const Regime regime : {Regime::typical, Regime::persistent, Regime::steep}) {
      if (small() && regime != Regime::typical) continue;
      Case test = base_case();
      test.lengths = {small() ? 70 : 300, 9};
      test.value_heads = 4;
      test.key_dim = 24;
      test.regime = regime;
      test.gate = gate;
      test.lower_bound = -3;
      expect_variants_match(test);
    }
  }
}

/// The first head stays ordinary. Under softplus the second's huge rate meets tiny values, and some tokens forget all.
TEST_P(KernelTest, SaturatedGates) {
  for (const GateActivation gate : {GateActivation::softplus, GateActivation::bounded}) {
    for (const Rule rule : kRules) {
      const Case test{.rule = rule,
                      .lengths = {40},
                      .value_heads = 2,
                      .regime = Regime::typical,
                      .dtype = DType::float16,
                      .gate = gate,
                      .summaries = rule == Rule::gdn};
      Inputs inputs = make_inputs(test);
      inputs.a_log[1] = 100;
      std::fill_n(inputs.dt_bias.rbegin(), test.decay_channels(), gate == GateActivation::softplus ? -96 : 3);
      EXPECT_TRUE(matches_reference(test, inputs));
    }
  }
}

TEST_P(KernelTest, GateParametersAreOptional) {
  for (const bool a_log : {false, true}) {
    Case test = base_case();
    test.regime = Regime::typical;
    test.gate = a_log ? GateActivation::softplus : GateActivation::bounded;
    test.a_log = a_log;
    test.dt_bias = !a_log;
    test.parameter_dtype = a_log ? DType::bfloat16 : DType::float16;
    expect_variants_match(test);
  }
}

TEST_P(KernelTest, GateParameterGradientsAreOptional) {
  Case base = base_case();
  base.gate = GateActivation::softplus;
  for (const Case& test : variants(base)) {
    const Inputs inputs = make_inputs(test);
    Call call(backend(), test, inputs);
    Results want = reference(test, inputs);
    call.backward.grad_a_log = {};
    want.erase("grad_a_log");
    if (test.rule == Rule::kda) {
      call.backward.grad_dt_bias = {};
      want.erase("grad_dt_bias");
    }
    const Errors errors = compare(call.run(), want);
    EXPECT_TRUE(within_limits(backend(), test, errors)) << describe(backend(), test, errors);
  }
}

TEST_P(KernelTest, StatesAreOptional) {
  for (const bool initial : {false, true}) {
    Case test = base_case();
    test.initial_state = initial;
    test.final_state = !initial;
    expect_variants_match(test);
  }
}

TEST_P(KernelTest, StatesOfSomeDocumentsOnly) {
  Case test = base_case();
  test.lengths = {10, 20, 0, 30, 0};
  test.first_state = 1;
  test.state_count = 2;
  expect_variants_match(test);
}

TEST_P(KernelTest, ValueFirstStates) {
  Case test = base_case();
  test.state_layout = Layout::transposed;
  expect_variants_match(test);
}

TEST_P(KernelTest, ForwardWithoutSaving) {
  Case test = base_case();
  test.lengths = {small() ? 130 : 600};
  test.backward = false;
  test.summaries = false;
  expect_variants_match(test);
}

TEST_P(KernelTest, SummaryWithoutTransition) {
  Case test = base_case();
  test.transition = false;
  test.backward = false;
  expect_variants_match(test);
}

TEST_P(KernelTest, FadingChangesNoSummaryBeyondRounding) {
  for (const Regime regime : {Regime::mixed, Regime::steep}) {
    for (const bool transition : {true, false}) {
      expect_variants_match({.lengths = {small() ? 170 : 1500, transition ? 20 : 21},
                             .key_heads = 2,
                             .value_heads = 2,
                             .key_dim = 40,
                             .value_dim = 24,
                             .regime = regime,
                             .allow_fade = true,
                             .backward = false,
                             .summaries = true,
                             .transition = transition});
    }
  }
}

TEST_P(KernelTest, AFadedTransitionIsKeptUnlessFadingIsAllowed) {
  for (const Case& test :
       variants({.lengths = {160}, .key_dim = 32, .value_dim = 16, .backward = false, .summaries = true})) {
    Inputs inputs = make_inputs(test);
    inputs.g.assign(inputs.g.size(), -0.25);
    const Results got = Call(backend(), test, inputs).run();
    EXPECT_LE(relative_error(got.at("summary_transition"), reference(test, inputs).at("summary_transition")),
              error_limit(backend(), test, "summary_transition"))
        << test;
  }
}

TEST_P(KernelTest, AllOptionsAtOnce) {
  expect_variants_match({.lengths = {small() ? 70 : 530, 0, 33},
                         .padding_after = 4,
                         .key_heads = 2,
                         .value_heads = 4,
                         .key_dim = small() ? 48 : 96,
                         .value_dim = small() ? 64 : 192,
                         .regime = Regime::mixed,
                         .layout = Layout::row_gaps,
                         .state_layout = Layout::transposed,
                         .scale = 0.3F,
                         .normalize_qk = true,
                         .gate = GateActivation::bounded,
                         .beta_sigmoid_scale = 2,
                         .allow_fade = true,
                         .summaries = true});
}

}  // namespace
}  // namespace deltarelay::testing
