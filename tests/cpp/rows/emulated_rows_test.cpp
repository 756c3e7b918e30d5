#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <random>
#include <string>

#include "cpu/logprobs/kernels.h"
#include "cpu/norm/kernels.h"
#include "cuda/logprobs/kernels.h"
#include "cuda/norm/kernels.h"
#include "machine.h"
#include "support/errors.h"
#include "support/guarded_tensor.h"

namespace deltarelay::testing {
namespace {

constexpr auto kDTypes = {DType::float32, DType::bfloat16, DType::float16};
constexpr auto kLayouts = {Layout::contiguous, Layout::row_gaps, Layout::unaligned, Layout::scattered};

/// Every result by name. Reading one fails if anything around it was written.
using Named = std::map<std::string, Values>;

struct RowCase {
  Shape shape;
  DType dtype = DType::bfloat16;
  Layout layout = Layout::contiguous;  ///< Of the first input.
  bool in_place = false;
  NormActivation activation = NormActivation::silu;
};

GuardedTensor random_tensor(int seed, DType dtype, const Shape& shape, Layout layout = Layout::contiguous) {
  std::mt19937 generator(seed);
  GuardedTensor tensor(Backend{}, dtype, shape, layout);
  Values values(tensor.view().elements());
  std::ranges::generate(values, [&] { return std::normal_distribution(0.0, 2.0)(generator); });
  tensor.write(values);
  return tensor;
}

template <class Kernels, class Call>
void run_guarded(const Kernels& kernels, const Call& call) {
  const GuardedBuffer workspace(Backend{}, kernels.workspace_bytes(call));
  kernels.run(call, {.workspace = workspace.buffer(), .threads = 1});
  workspace.check_guards();
}

/// Without eps, so that a row that does not exist would spoil the weight's gradient.
Named norm_results(const NormKernels& kernels, const RowCase& test) {
  const auto like_x = [&] { return GuardedTensor(Backend{}, test.dtype, test.shape); };
  const GuardedTensor gate = random_tensor(1, test.dtype, test.shape, Layout::row_gaps);
  const GuardedTensor weight = random_tensor(2, DType::float16, {test.shape.back()}, Layout::scattered);
  const GuardedTensor grad_output = random_tensor(3, test.dtype, test.shape);
  GuardedTensor x = random_tensor(4, test.dtype, test.shape, test.layout);
  GatedNormInputs inputs{x.view(), gate.view(), weight.view(), 0, test.activation};
  const GuardedTensor output = test.in_place ? x : like_x();
  run_guarded(kernels, GatedNormForward{inputs, output.view()});

  x = random_tensor(4, test.dtype, test.shape, test.layout);
  inputs.x = x.view();
  const GuardedTensor grad_x = test.in_place ? x : like_x();
  const GuardedTensor grad_gate = like_x();
  const GuardedTensor grad_weight(Backend{}, DType::float32, {test.shape.back()}, Layout::scattered);
  run_guarded(kernels,
              GatedNormBackward{inputs, grad_output.view(), grad_x.view(), grad_gate.view(), grad_weight.view()});
  return {{"output", output.read()},
          {"grad_x", grad_x.read()},
          {"grad_gate", grad_gate.read()},
          {"grad_weight", grad_weight.read()}};
}

/// The first half of the first row is masked.
Named logprobs_results(const LogprobsKernels& kernels, const RowCase& test, const Values& target_values) {
  const Shape rows(test.shape.begin(), test.shape.end() - 1);
  Shape pairs = rows;
  pairs.push_back(2);
  const GuardedTensor logits = random_tensor(1, test.dtype, test.shape, test.layout);
  Values values = logits.read();
  std::fill_n(values.begin(), test.shape.back() / 2, -std::numeric_limits<double>::infinity());
  logits.write(values);
  const GuardedTensor targets(Backend{}, DType::int32, rows, Layout::scattered);
  targets.write(target_values);
  const GuardedTensor output(Backend{}, DType::float32, rows);
  const GuardedTensor logsumexp(Backend{}, DType::float32, pairs, Layout::scattered);
  const GuardedTensor grad_output = random_tensor(2, DType::float32, rows);
  const GuardedTensor grad_logits = test.in_place ? logits : GuardedTensor(Backend{}, test.dtype, test.shape);
  const LogprobsInputs inputs{logits.view(), targets.view()};
  run_guarded(kernels, LogprobsForward{inputs, output.view(), logsumexp.view()});
  kernels.run(LogprobsBackward{inputs, logsumexp.view(), grad_output.view(), grad_logits.view()}, {.threads = 1});
  return {{"output", output.read()}, {"logsumexp", logsumexp.read()}, {"grad_logits", grad_logits.read()}};
}

void expect_alike(const Named& got, const Named& want, const RowCase& test) {
  for (const auto& [name, values] : want) {
    EXPECT_LT(relative_error(got.at(name), values), test.dtype == DType::float32 ? 2e-6 : 5e-4)
        << name << ", size " << test.shape.back() << ", layout " << static_cast<int>(test.layout);
  }
}

void expect_norm_like_the_cpu(const RowCase& test) {
  emulator::set_device(9, 1);
  const Named want = norm_results(cpu::norm_kernels(cpu::InstructionSet::portable), test);
  expect_alike(norm_results(cuda::norm_kernels(), test), want, test);
}

void expect_logprobs_like_the_cpu(const RowCase& test) {
  const auto last = static_cast<double>(test.shape.back() - 1);
  const Values targets{last, 0, -1, std::floor(last / 2), std::floor(last / 3), last};
  const Named want = logprobs_results(cpu::logprobs_kernels(cpu::InstructionSet::portable), test, targets);
  expect_alike(logprobs_results(cuda::logprobs_kernels(), test, targets), want, test);
}

TEST(EmulatedNorm, SizesAndTypes) {
  for (const DType dtype : kDTypes) {
    for (const std::int64_t size : {8, 37, 128, 192, 1000, 4096, 8192, 8200}) {
      expect_norm_like_the_cpu({.shape = {5, size}, .dtype = dtype});
    }
  }
  expect_norm_like_the_cpu({.shape = {0, 128}});
}

TEST(EmulatedNorm, SeveralStepsInEveryLayoutAndInPlace) {
  for (const Layout layout : kLayouts) {
    expect_norm_like_the_cpu({.shape = {3, 61, 3, 128}, .layout = layout, .in_place = true});
    expect_norm_like_the_cpu({.shape = {2, 7, 64}, .layout = layout, .activation = NormActivation::sigmoid});
  }
  expect_norm_like_the_cpu({.shape = {37, 2048}, .dtype = DType::float32, .in_place = true});
}

TEST(EmulatedLogprobs, SizesAndTypes) {
  for (const DType dtype : kDTypes) {
    for (const std::int64_t size : {1, 7, 64, 16383, 66001}) {
      expect_logprobs_like_the_cpu({.shape = {2, 3, size}, .dtype = dtype});
    }
  }
}

TEST(EmulatedLogprobs, EveryLayoutAndInPlace) {
  for (const Layout layout : kLayouts) {
    for (const bool in_place : {false, true}) {
      expect_logprobs_like_the_cpu({.shape = {2, 3, 9001}, .layout = layout, .in_place = in_place});
    }
  }
}

TEST(EmulatedLogprobs, ATargetPastTheVocabularyGivesNan) {
  const Named got = logprobs_results(cuda::logprobs_kernels(), {.shape = {3, 50}}, {49, 50, 2e9});
  const auto is_nan = [](double value) { return std::isnan(value); };
  EXPECT_EQ(std::ranges::count_if(got.at("output"), is_nan), 2);
  EXPECT_EQ(std::ranges::count_if(got.at("grad_logits"), is_nan), 100);
}

}  // namespace
}  // namespace deltarelay::testing
