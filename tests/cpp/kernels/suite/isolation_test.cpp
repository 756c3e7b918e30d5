// What must not influence a result: other documents, threads, earlier runs and addresses.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "suite/kernel_test.h"

namespace deltarelay::testing {
namespace {

TEST_P(KernelTest, NoStateLeaksIntoTheNextDocument) {
  for (const Case& test : variants({.lengths = {1, 1}, .key_dim = 1, .value_dim = 1, .initial_state = false})) {
    Inputs inputs = make_inputs(test);
    inputs.q = inputs.k = {1, 1};
    inputs.v = {1, 0};
    inputs.beta = {0.5, 0.5};
    inputs.g = {0, 0};
    EXPECT_EQ(Call(backend(), test, inputs).run().at("output"), (Values{0.5, 0})) << test;
  }
}

TEST_P(KernelTest, NeighboursFullOfNaNChangeNoBit) {
  constexpr std::int64_t kNeighbour = 21;
  const Case base{.lengths = {kNeighbour, small() ? 75 : 300, kNeighbour}, .key_dim = 32, .value_dim = 32};
  for (const Case& test : variants(base)) {
    const auto middle_document = [&](const Inputs& inputs) {
      Results results = Call(backend(), test, inputs).run();
      for (auto& [name, values] : results) {
        const std::int64_t edge =
            name.ends_with("state") ? std::ssize(values) / 3 : std::ssize(values) / test.total_tokens() * kNeighbour;
        values = Values(values.begin() + edge, values.end() - edge);
      }
      return results;
    };
    Inputs inputs = make_inputs(test);
    const Results clean = middle_document(inputs);
    for (Values* values : {&inputs.q, &inputs.k, &inputs.v, &inputs.g, &inputs.beta, &inputs.grad_output}) {
      const std::int64_t edge = std::ssize(*values) / test.total_tokens() * kNeighbour;
      std::fill_n(values->begin(), edge, std::nan(""));
      std::fill_n(values->rbegin(), edge, std::nan(""));
    }
    EXPECT_TRUE(same_bits(middle_document(inputs), clean)) << test;
  }
}

TEST_P(KernelTest, ThreadsAndRepetitionChangeNoBit) {
  const Case base{.lengths = {small() ? 70 : 700, 30},
                  .value_heads = 2,
                  .key_dim = 48,
                  .value_dim = 80,
                  .regime = Regime::typical,
                  .normalize_qk = true,
                  .gate = GateActivation::softplus,
                  .allow_fade = true,
                  .summaries = true,
                  .threads = 1};
  for (Case test : variants(base)) {
    const Inputs inputs = make_inputs(test);
    const Results first = Call(backend(), test, inputs).run();
    for (const int threads : {2, 1, 5, 16}) {
      if (small() && threads != 2) continue;
      test.threads = threads;
      EXPECT_TRUE(same_bits(Call(backend(), test, inputs).run(), first)) << test;
    }
  }
}

TEST_P(KernelTest, BackwardRunsTwiceAndOnMovedInputs) {
  for (Case test : variants({.lengths = {small() ? 70 : 300}, .key_dim = 32, .value_dim = 32})) {
    const Inputs inputs = make_inputs(test);
    const Call call(backend(), test, inputs);
    Results first = call.run();
    call.run_backward();
    EXPECT_TRUE(same_bits(call.results(), first)) << test;

    test.layout = Layout::unaligned;
    Call moved(backend(), test, inputs);
    moved.backward.saved = call.forward.saved;
    moved.run_backward();
    std::erase_if(first, [](const auto& result) { return !result.first.starts_with("grad_"); });
    const Errors errors = compare(moved.results(), first);
    EXPECT_TRUE(within_limits(backend(), test, errors)) << describe(backend(), test, errors);
  }
}

TEST_P(KernelTest, BackwardRunsFromACopyOfTheSavedMemory) {
  // The CPU's kernels save nothing for a short row.
  for (const Case& test : variants({.lengths = {small() && backend().sixteen_bit_operands ? 70 : 300}})) {
    const Inputs inputs = make_inputs(test);
    Call call(backend(), test, inputs);
    const Results first = call.run();

    const Buffer saved = call.forward.saved;
    ASSERT_GT(saved.bytes, 0U) << test;
    const GuardedBuffer memory(backend(), Buffer::kAlignment + saved.bytes);
    call.backward.saved.data = static_cast<std::byte*>(memory.buffer().data) + Buffer::kAlignment;
    std::memcpy(call.backward.saved.data, saved.data, saved.bytes);
    std::memset(saved.data, 0xFF, saved.bytes);
    call.run_backward();
    EXPECT_TRUE(same_bits(call.results(), first)) << test;
  }
}

}  // namespace
}  // namespace deltarelay::testing
