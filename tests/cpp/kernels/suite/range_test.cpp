// float16 inputs that fit their type, as the right results do, while values inside a kernel would not.
#include <cmath>

#include "suite/kernel_test.h"
#include "support/reference.h"

namespace deltarelay::testing {
namespace {

/// What multiplies the inputs of a case.
struct Magnitudes {
  double rows = 1;         ///< Of q and k.
  double every_third = 1;  ///< Of those rows, once more.
  double values = 1;
  double state = 1;
  double state_entry = 0;  ///< Is added to one entry.
  double grad_output = 1;
  double grad_state = 1;
};

Inputs inputs_at(const Case& test, const Magnitudes& sizes) {
  Inputs inputs = make_inputs(test);
  const auto multiply = [&](Values& values, DType dtype, double factor, double every_third = 1) {
    for (std::size_t index = 0; index < values.size(); ++index) {
      values[index] = round_to(dtype, values[index] * factor * (index / test.key_dim % 3 == 0 ? every_third : 1));
    }
  };
  multiply(inputs.q, test.dtype, sizes.rows, sizes.every_third);
  multiply(inputs.k, test.dtype, sizes.rows, sizes.every_third);
  multiply(inputs.v, test.dtype, sizes.values);
  multiply(inputs.grad_output, test.dtype, sizes.grad_output);
  inputs.initial_state[5] += sizes.state_entry;
  multiply(inputs.initial_state, DType::float32, sizes.state);
  multiply(inputs.grad_final_state, DType::float32, sizes.grad_state);
  return inputs;
}

/// Leaves out the float16 results that are mostly subnormal.
void expect_what_fits_matches(const Backend& backend, const Magnitudes& sizes, bool summaries = false) {
  for (const Rule rule : kRules) {
    const Case test{.rule = rule,
                    .lengths = {80},
                    .regime = Regime::typical,
                    .dtype = DType::float16,
                    .normalize_qk = true,
                    .summaries = summaries};
    const Inputs inputs = inputs_at(test, sizes);
    Results want = reference(test, inputs);
    for (const char* name : {"output", "grad_q", "grad_k", "grad_v"}) {
      double squares = 0;
      for (const double value : want.at(name)) squares += value * value;
      if (std::sqrt(squares / double(want.at(name).size())) < 0x1p-14) want.erase(name);
    }
    const Errors errors = compare(Call(backend, test, inputs).run(), want);
    EXPECT_TRUE(within_limits(backend, test, errors)) << describe(backend, test, errors);
  }
}

TEST_P(KernelTest, Float16WithZeroKeys) {
  expect_what_fits_matches(backend(), {.every_third = 0, .values = 100, .grad_output = 0.1, .grad_state = 0.1}, true);
}

TEST_P(KernelTest, Float16WithShortKeys) { expect_what_fits_matches(backend(), {.rows = 4e-4}, true); }

TEST_P(KernelTest, Float16WithLongKeysAndLargeProducts) {
  expect_what_fits_matches(backend(), {.rows = 2e4, .values = 1e4, .grad_output = 1e4});
}

TEST_P(KernelTest, Float16WithAStateBeyondItsRange) { expect_what_fits_matches(backend(), {.state_entry = 7e4}); }

TEST_P(KernelTest, Float16WithATinyGradientOfTheState) {
  expect_what_fits_matches(backend(), {.grad_output = 0, .grad_state = 1e-7});
}

TEST_P(KernelTest, Float16WithTinyValuesAndGradients) {
  expect_what_fits_matches(backend(), {.values = 1e-6, .state = 1e-6, .grad_output = 1e-6, .grad_state = 1e-6});
}

}  // namespace
}  // namespace deltarelay::testing
