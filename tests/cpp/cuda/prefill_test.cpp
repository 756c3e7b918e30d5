// The prefill on a pool, run by the emulator, against the CPU's.
#include <gtest/gtest.h>

#include <algorithm>
#include <list>
#include <random>

#include "cpu/delta_rule/kernels.h"
#include "cuda/backend.h"
#include "machine.h"
#include "support/errors.h"
#include "support/guarded_tensor.h"

namespace deltarelay::testing {
namespace {

using Numbers = std::vector<std::int64_t>;

constexpr std::int64_t kFar = std::int64_t{1} << 40;
constexpr std::int64_t kSlots = 10;

struct PrefillCase {
  Numbers boundaries;
  Numbers slots;
  Numbers offsets;  ///< Three for each sequence, like the checkpoints.
  Numbers checkpoints;
  std::int64_t tokens = 0;
  std::int64_t size = 128;
  DType dtype = DType::bfloat16;
  DType pool = DType::float32;
  Layout layout = Layout::transposed;
  bool kda = false;
  bool apart = false;  ///< Whether the checkpoints have a tensor of their own.
  bool batch_invariant = false;
};

struct Results {
  Values output;
  Values pool;
  Values checkpoints;

  [[nodiscard]] static Values row(const Values& states, std::int64_t slot) {
    const std::int64_t size = std::ssize(states) / kSlots;
    return {states.begin() + slot * size, states.begin() + (slot + 1) * size};
  }
};

/// The second sequence has no history, and slot 0 is padding.
Results prefill(const DeltaRuleKernels& kernels, PrefillCase test) {
  const Backend host;
  std::minstd_rand generator(1);
  std::list<GuardedTensor> tensors;
  const auto random = [&](DType dtype, const Shape& shape, double low, double high,
                          Layout layout = Layout::contiguous) {
    const GuardedTensor& tensor = tensors.emplace_back(host, dtype, shape, layout);
    Values values(tensor.view().elements());
    std::ranges::generate(values, [&] { return low + (high - low) * static_cast<double>(generator() % 2048) / 2048; });
    tensor.write(values);
    return &tensor;
  };
  const auto integers = [](Numbers& values, std::initializer_list<std::int64_t> shape) {
    return values.empty() ? TensorView{} : TensorView::contiguous(values.data(), DType::int64, {}, shape);
  };
  const std::int64_t count = std::ssize(test.slots);
  const Shape rows{1, test.tokens, 1, test.size};
  const Shape states{kSlots, 1, test.size, test.size};
  std::vector<std::uint8_t> history(count, 1);
  if (count > 1) history[1] = 0;
  const GuardedTensor* pool = random(test.pool, states, -1, 1, test.layout);
  const GuardedTensor* checkpoints = test.apart ? random(DType::float32, states, -1, 1) : pool;
  const GuardedTensor* output = random(test.dtype, rows, -1, 1);
  const PrefillParams params{
      .problem = {.decay_per_channel = test.kda,
                  .batch = 1,
                  .tokens = test.tokens,
                  .documents = count,
                  .key_heads = 1,
                  .value_heads = 1,
                  .key_dim = static_cast<int>(test.size),
                  .value_dim = static_cast<int>(test.size),
                  .q = random(test.dtype, rows, -1, 1)->view(),
                  .k = random(test.dtype, rows, -1, 1)->view(),
                  .v = random(test.dtype, rows, -1, 1)->view(),
                  .g = random(DType::float32, {1, test.tokens, 1, test.kda ? test.size : 1}, -0.004, 0)->view(),
                  .beta = random(DType::float32, {1, test.tokens, 1}, 0, 0.5)->view(),
                  .cu_seqlens = integers(test.boundaries, {count + 1}),
                  .scale = 1,
                  .normalize_qk = true,
                  .allow_fade = true,
                  .batch_invariant = test.batch_invariant},
      .sequences = {.count = count,
                    .tokens = test.tokens,
                    .slots = kSlots,
                    .padding_slot = 0,
                    .cu_seqlens = integers(test.boundaries, {count + 1}),
                    .state_indices = integers(test.slots, {count}),
                    .has_initial_state = TensorView::contiguous(history.data(), DType::boolean, {}, {count}),
                    .stop_indices = integers(test.checkpoints, {count, 3})},
      .options = {.stop_offsets = integers(test.offsets, {count, 3}),
                  .stop_states = test.apart ? checkpoints->view() : TensorView{}},
      .pool = pool->view(),
      .output = output->view()};
  const GuardedBuffer workspace(host, kernels.workspace_bytes(params, 1));
  kernels.run(params, {.workspace = workspace.buffer(), .threads = 1});
  workspace.check_guards();
  return {output->read(), pool->read(), checkpoints->read()};
}

class Prefill : public ::testing::TestWithParam<cuda::KernelFamily> {
 protected:
  /// Its few multiprocessors cut a long sequence.
  static Results on_gpu(const PrefillCase& test) {
    emulator::set_device(9, 6);
    return prefill(cuda::delta_rule_kernels(GetParam()), test);
  }

  static void expect_like_the_cpu(const PrefillCase& test) {
    const Results got = on_gpu(test);
    const Results want = prefill(cpu::delta_rule_kernels(cpu::InstructionSet::portable), test);
    const double limit = test.dtype == DType::float32 ? 2e-5 : 7e-3;
    EXPECT_LT(relative_error(got.output, want.output), limit);
    for (std::int64_t slot = 0; slot < kSlots; ++slot) {
      EXPECT_LT(relative_error(Results::row(got.pool, slot), Results::row(want.pool, slot)), limit) << "slot " << slot;
      EXPECT_LT(relative_error(Results::row(got.checkpoints, slot), Results::row(want.checkpoints, slot)), limit)
          << "checkpoint " << slot;
    }
  }
};

/// A single token, a short prompt, an empty lane on a live slot, padding, a long prompt, and tokens of no sequence.
PrefillCase mixed_batch() {
  return {.boundaries = {0, 1, 71, 71, 140, 1400},
          .slots = {1, 2, 2, 0, 3},
          .offsets = {-1, 0, 2, 9, 70, 71, 0, 0, 0, 1, 2, 3, 128, 700, 701},
          .checkpoints = {9, 4, 9, 5, 6, 9, 9, 9, 9, 9, 9, 9, 7, 8, 9},
          .tokens = 1403};
}

TEST_P(Prefill, AMixedBatchWithCheckpointsAnywhere) {
  PrefillCase test = mixed_batch();
  expect_like_the_cpu(test);
  test.kda = true;
  test.dtype = test.pool = DType::float16;
  test.layout = Layout::contiguous;
  expect_like_the_cpu(test);
}

TEST_P(Prefill, OtherSizesAndLayouts) {
  PrefillCase test = mixed_batch();
  test.size = 22;
  test.dtype = DType::float32;
  test.apart = true;
  expect_like_the_cpu(test);
}

TEST_P(Prefill, FewChunksAmongManySequences) {
  PrefillCase test{.boundaries = {0, 0, 300}, .slots = {-1, 4}, .tokens = 300, .pool = DType::bfloat16};
  test.boundaries.resize(41, 300);
  test.slots.resize(40, -1);
  expect_like_the_cpu(test);
  test.slots[1] = -1;
  expect_like_the_cpu(test);
}

TEST_P(Prefill, ACheckpointHasTheBitsOfAPrefillThatEndsThere) {
  PrefillCase test{.boundaries = {0, 150}, .slots = {1}, .tokens = 150, .batch_invariant = true};
  const Results plain = on_gpu(test);
  test.offsets = {64, 100, 128};
  test.checkpoints = {2, 3, 4};
  const Results stopped = on_gpu(test);
  EXPECT_EQ(stopped.output, plain.output);
  EXPECT_EQ(Results::row(stopped.pool, 1), Results::row(plain.pool, 1));
  test.boundaries = {0, 128};
  test.offsets = test.checkpoints = {};
  EXPECT_EQ(Results::row(on_gpu(test).pool, 1), Results::row(stopped.pool, 4));
}

/// The tensors' guards throw if not.
TEST_P(Prefill, BadIndicesStayInBounds) {
  PrefillCase test{.boundaries = {500, -kFar, kFar, 3, 400},
                   .slots = {kFar, 1, 2, 2},
                   .offsets = {1, 2, 3, kFar, 500, -kFar, 0, 0, 0, 300, 70, 70},
                   .checkpoints = {1, 1, 1, 3, kSlots, 3, 4, 4, 4, -kFar, 5, 5},
                   .tokens = 600,
                   .pool = DType::bfloat16};
  const Results untouched = on_gpu({.boundaries = {0, 0}, .slots = {-1}, .tokens = 1, .pool = DType::bfloat16});
  EXPECT_EQ(Results::row(on_gpu(test).pool, kSlots - 1), Results::row(untouched.pool, kSlots - 1));
  test.tokens = 1403;  // Enough for several ranges.
  test.boundaries = {1200, 1403, 900, 0, 1000};
  EXPECT_EQ(Results::row(on_gpu(test).pool, kSlots - 1), Results::row(untouched.pool, kSlots - 1));
}

INSTANTIATE_TEST_SUITE_P(Emulated, Prefill,
                         ::testing::Values(cuda::KernelFamily::general, cuda::KernelFamily::fastest));

}  // namespace
}  // namespace deltarelay::testing
