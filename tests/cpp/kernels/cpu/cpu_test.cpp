// The suite on each instruction set, and what only the CPU back end promises.
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "cpu/delta_rule/kernels.h"
#include "cpu/tensor_kernels.h"
#include "cpu/threads.h"
#include "suite/kernel_test.h"
#include "support/reference.h"

namespace deltarelay::cpu::delta_rule::sixteen_lanes {
extern const TargetKernels kKernels;
}
namespace deltarelay::cpu::tensor::sixteen_lanes {
extern const AffineKernels kKernels;
}

namespace deltarelay::testing {
namespace {

std::vector<Backend> cpu_backends() {
  std::vector<Backend> backends;
  for (const cpu::InstructionSet set : cpu::supported_instruction_sets()) {
    backends.push_back({name_of(set), &cpu::delta_rule_kernels(set), &cpu::tensor_kernels(set)});
  }
  if (backends.back().name != "avx512") {
    static const cpu::CpuDeltaRuleKernels kDeltaRule(cpu::delta_rule::sixteen_lanes::kKernels);
    static const cpu::CpuTensorKernels kTensor(cpu::tensor::sixteen_lanes::kKernels);
    backends.push_back(
        {.name = "sixteen_lanes", .delta_rule = &kDeltaRule, .tensor = &kTensor, .small_sizes_only = true});
  }
  return backends;
}

INSTANTIATE_TEST_SUITE_P(Cpu, KernelTest, ::testing::ValuesIn(cpu_backends()), ::testing::PrintToStringParamName());

class CpuKernelTest : public KernelTest {};
INSTANTIATE_TEST_SUITE_P(Cpu, CpuKernelTest, ::testing::ValuesIn(cpu_backends()), ::testing::PrintToStringParamName());

TEST_P(CpuKernelTest, EveryInstructionSetReadsWhatThisOneSaves) {
  for (const Case& test : variants({.lengths = {300}, .key_dim = 40, .value_dim = 56})) {
    const Inputs inputs = make_inputs(test);
    const Results want = reference(test, inputs);
    const Call writer(backend(), test, inputs);
    writer.run_forward();
    for (const Backend& other : cpu_backends()) {
      Call reader(other, test, inputs);
      reader.backward.saved = writer.forward.saved;
      const Errors errors = compare(reader.run(), want);
      EXPECT_TRUE(within_limits(other, test, errors)) << describe(other, test, errors);
    }
  }
}

TEST_P(CpuKernelTest, PackingChangesNoBit) {
  const Case base{.lengths = {37, 600}, .key_dim = 32, .value_dim = 48, .summaries = true, .threads = 4};
  for (const Case& test : variants(base)) {
    Inputs inputs = make_inputs(test);
    Results packed = Call(backend(), test, inputs).run();
    const auto drop_first_document = [&](Values& values, bool is_state) {
      const std::int64_t size = std::ssize(values);
      values.erase(values.begin(),
                   values.begin() + (is_state ? size / 2 : size / test.total_tokens() * test.lengths[0]));
    };
    for (auto& [name, values] : packed) drop_first_document(values, name.ends_with("state") || name.starts_with("sum"));
    for (Values* values : {&inputs.q, &inputs.k, &inputs.v, &inputs.g, &inputs.beta, &inputs.grad_output}) {
      drop_first_document(*values, false);
    }
    for (Values* values : {&inputs.initial_state, &inputs.grad_final_state}) drop_first_document(*values, true);
    Case alone = test;
    alone.lengths = {600};
    alone.threads = 1;
    EXPECT_TRUE(same_bits(Call(backend(), alone, inputs).run(), packed)) << test;
  }
}

TEST_P(CpuKernelTest, SavedMemoryIgnoresTheNumberOfDocuments) {
  DeltaRuleProblem problem{
      .batch = 1, .tokens = 4096, .documents = 1, .key_heads = 4, .value_heads = 8, .key_dim = 128, .value_dim = 128};
  const std::size_t one_document = backend().delta_rule->saved_bytes(problem);
  problem.documents = 4096;
  EXPECT_EQ(backend().delta_rule->saved_bytes(problem), one_document);
  EXPECT_LE(one_document, sizeof(float) * 4096 * 8 * 128 / 2);
}

TEST_P(CpuKernelTest, SummariesStopWhereTheyHaveFaded) {
  const Case base{
      .lengths = {400}, .key_dim = 32, .value_dim = 32, .allow_fade = true, .backward = false, .summaries = true};
  for (const Case& test : variants(base)) {
    Inputs inputs = make_inputs(test);
    inputs.g.assign(inputs.g.size(), -0.25);
    const Results whole = Call(backend(), test, inputs).run();
    inputs.v.front() = inputs.grad_output.back() = std::nan("");
    const Results stopped = Call(backend(), test, inputs).run();
    for (const char* name : {"summary_state", "summary_gradient"}) EXPECT_EQ(stopped.at(name), whole.at(name)) << name;
    EXPECT_EQ(stopped.at("summary_transition"), Values(std::size_t{32} * 32));
  }
}

TEST_P(CpuKernelTest, EverySixteenBitValueIsReadAndRoundedRight) {
  // One-token documents with q = k = beta = 1 give scale * v, which is exact in float32.
  constexpr std::int64_t kSide = 256;
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    const Case test{.lengths = std::vector<std::int64_t>(kSide, 1),
                    .key_dim = 1,
                    .value_dim = kSide,
                    .dtype = dtype,
                    .scale = 1.5F,
                    .initial_state = false,
                    .final_state = false,
                    .backward = false};
    Inputs inputs = make_inputs(test);
    inputs.q = inputs.k = inputs.beta = Values(kSide, 1);
    const Call call(backend(), test, inputs);
    auto* bits = static_cast<std::uint16_t*>(call.forward.problem.v.data);
    std::iota(bits, bits + kSide * kSide, 0);
    const Values values = read_values(call.forward.problem.v);
    const Values outputs = call.run().at("output");
    for (std::size_t index = 0; index < values.size(); ++index) {
      if (!std::isfinite(values[index])) {
        ASSERT_FALSE(std::isfinite(outputs[index])) << index;
      } else if (std::abs(values[index]) >= std::numeric_limits<float>::min()) {
        ASSERT_EQ(outputs[index], round_to(dtype, 1.5 * values[index])) << index;
      }
    }
  }
}

TEST_P(CpuKernelTest, OffsetsPastThirtyTwoBits) {
  // Only the pages that are touched take memory.
  constexpr std::int64_t kStride = (std::int64_t{1} << 27) + 4096;
  constexpr std::int64_t kTokens = 19;
  constexpr std::size_t kBytes = sizeof(float) * kStride * kTokens;
  void* address = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) GTEST_SKIP() << "cannot reserve " << kBytes << " bytes of address space";
  const std::shared_ptr<void> mapping(address, [](void* start) { munmap(start, kBytes); });

  const Case test{.rule = Rule::kda, .lengths = {17, 2}, .key_dim = 16, .value_dim = 16};
  const Inputs inputs = make_inputs(test);
  const Results want = Call(backend(), test, inputs).run();
  Call call(backend(), test, inputs);
  auto* next = static_cast<float*>(address);
  const auto spread = [&](TensorView& view, int dim, std::int64_t stride) {
    const Values values = read_values(view);
    view.data = std::exchange(next, next + 256);
    view.strides[dim] = stride;
    write_values(view, values);
  };
  DeltaRuleProblem& problem = call.forward.problem;
  for (TensorView* view : {&problem.q, &problem.k, &problem.v, &problem.g, &problem.beta, &call.forward.output,
                           &call.backward.grad_output, &call.backward.grad_k}) {
    spread(*view, 1, kStride);
  }
  spread(call.forward.final_state.rows, 0, kStride * (kTokens - 1));
  call.backward.problem = problem;
  Results got = call.run();
  got["output"] = read_values(call.forward.output);
  got["grad_k"] = read_values(call.backward.grad_k);
  got["final_state"] = read_values(call.forward.final_state.rows);
  EXPECT_TRUE(same_bits(got, want));
}

TEST(CpuThreads, DenormalsAreFlushedDuringWorkOnly) {
  const auto halve_smallest = [] {
    const volatile float smallest = std::numeric_limits<float>::min();
    const volatile float half = smallest / 2;
    return std::bit_cast<std::uint32_t>(float{half});
  };
  std::vector<std::uint32_t> inside(8, 1);
  cpu::parallel_for(8, 2, [&](std::int64_t index, int /*thread*/) { inside[index] = halve_smallest(); });
  EXPECT_EQ(inside, std::vector<std::uint32_t>(8, 0));
  int keeping = 0;
#pragma omp parallel num_threads(2) reduction(+ : keeping)
  keeping += halve_smallest() != 0 ? 1 : 0;
  EXPECT_EQ(keeping, 2);
}

}  // namespace
}  // namespace deltarelay::testing
