#include <gtest/gtest.h>

#include <algorithm>
#include <list>
#include <random>

#include "cpu/convolution/kernels.h"
#include "cpu/delta_rule/decode/kernels.h"
#include "cuda/convolution/kernels.h"
#include "cuda/delta_rule/decode/kernels.h"
#include "machine.h"
#include "support/errors.h"
#include "support/guarded_tensor.h"

namespace deltarelay::testing {
namespace {

using Integers = std::vector<std::int64_t>;

constexpr std::int64_t kFar = std::int64_t{1} << 40;
constexpr std::int64_t kTokens = 12;
constexpr std::int64_t kSlots = 9;
constexpr std::int64_t kHeads = 2;

/// Four sequences. The second has no history.
struct SlotCase {
  Integers boundaries{0, 5, 7, 7, 10};
  Integers slots{6, 0, 3, -1};  ///< Twice as many for draft tokens.
  Integers accepted;
  Integers checkpoints;  ///< Two for each sequence, every two tokens.
  std::int64_t keys = 128;
  std::int64_t values = 72;
  DType dtype = DType::float32;
  Layout state_layout = Layout::contiguous;
  bool kda = false;
  std::int64_t channels = 130;  ///< Of the convolution.
  bool float_pool = false;
  bool float_parameters = false;
};

/// The tensors of one back end's calls. Reading them fails if anything around them was written.
class Calls {
 public:
  Calls(SlotCase test, bool on_gpu) : test_(std::move(test)), on_gpu_(on_gpu) {
    const bool drafts = test_.slots.size() > 4;
    sequences_ = {.count = 4,
                  .tokens = kTokens,
                  .slots = kSlots,
                  .cu_seqlens = integers(test_.boundaries, {5}),
                  .state_indices = drafts ? integers(test_.slots, {4, 2}) : integers(test_.slots, {4}),
                  .has_initial_state = TensorView::contiguous(history_.data(), DType::boolean, {}, {4}),
                  .num_accepted_tokens = integers(test_.accepted, {4}),
                  .stop_indices = integers(drafts ? test_.slots : test_.checkpoints, {4, 2}),
                  .stop_every = drafts ? 1 : 2};
  }

  void decode() {
    const std::int64_t channels = test_.kda ? test_.keys : 1;
    const DeltaRuleProblem problem{.decay_per_channel = test_.kda,
                                   .batch = 1,
                                   .tokens = kTokens,
                                   .documents = 4,
                                   .key_heads = 1,
                                   .value_heads = kHeads,
                                   .key_dim = static_cast<int>(test_.keys),
                                   .value_dim = static_cast<int>(test_.values),
                                   .q = random(test_.dtype, {1, kTokens, 1, test_.keys}, Layout::scattered),
                                   .k = random(test_.dtype, {1, kTokens, 1, test_.keys}),
                                   .v = output(),
                                   .g = random(DType::float32, {1, kTokens, kHeads, channels}),
                                   .beta = random(test_.dtype, {1, kTokens, kHeads}),
                                   .a_log = random(test_.dtype, {kHeads}),
                                   .dt_bias = random(DType::float32, {kHeads, channels}),
                                   .scale = 0.5F,
                                   .normalize_qk = true,
                                   .gate = test_.kda ? GateActivation::bounded : GateActivation::softplus,
                                   .lower_bound = -0.5F,
                                   .beta_sigmoid_scale = 2};
    const TensorView pool = states(kSlots);
    const DecodeParams params{problem, sequences_, pool, pool, output()};
    const GuardedBuffer workspace(host_, kernels().workspace_bytes(params, 1));
    kernels().run(params, {.workspace = workspace.buffer(), .threads = 1});
    workspace.check_guards();
  }

  void move_states() {
    const TensorView pool = states(kSlots);
    const TensorView first_states = states(4);
    const std::int64_t pieces = sequences_.pieces();
    const TensorView transitions = random(DType::float32, {pieces, kHeads, test_.keys, test_.keys});
    const GuardedTensor& boundaries = tensors_.emplace_back(host_, DType::int64, Shape{pieces + 1});
    kernels().run(GatherParams{sequences_, pool, first_states}, {});
    kernels().run(CutParams{sequences_, boundaries.view()}, {});
    const GuardedTensor scratch(host_, DType::float32, {pieces, kHeads, test_.keys, test_.values});
    scratch.write(Values(scratch.view().elements(), 1));
    kernels().run(FoldParams{sequences_, first_states, transitions, scratch.view(), pool}, {});
    kernels().run(ScatterParams{sequences_, pool, states(4), output()}, {});
  }

  void update(int width, bool after_forward) {
    const std::int64_t channels = test_.channels;
    const DType parameters = test_.float_parameters ? DType::float32 : test_.dtype;
    const DType pool = test_.float_pool ? DType::float32 : test_.dtype;
    const Shape tokens{1, kTokens, channels};
    const ConvolutionProblem problem{.batch = 1,
                                     .tokens = kTokens,
                                     .documents = 4,
                                     .channels = channels,
                                     .width = width,
                                     .silu = true,
                                     .x = random(test_.dtype, tokens, Layout::row_gaps),
                                     .weight = random(parameters, {channels, width}),
                                     .bias = random(parameters, {channels})};
    (on_gpu_ ? cuda::convolution_kernels() : cpu::convolution_kernels(cpu::InstructionSet::portable))
        .run(ConvolutionUpdateParams{problem, sequences_, random(pool, {kSlots, channels, width}, test_.state_layout),
                                     random(test_.dtype, tokens), random(test_.dtype, tokens), after_forward},
             {.threads = 1});
  }

  [[nodiscard]] std::vector<Values> read() const {
    std::vector<Values> results;
    for (const GuardedTensor& tensor : tensors_) results.push_back(tensor.read());
    return results;
  }

 private:
  static TensorView integers(Integers& values, std::initializer_list<std::int64_t> shape) {
    return values.empty() ? TensorView{} : TensorView::contiguous(values.data(), DType::int64, {}, shape);
  }

  [[nodiscard]] const DecodeKernels& kernels() const {
    return on_gpu_ ? cuda::decode_kernels() : cpu::decode_kernels(cpu::InstructionSet::portable);
  }

  TensorView random(DType dtype, const Shape& shape, Layout layout = Layout::contiguous) {
    const GuardedTensor& tensor = tensors_.emplace_back(host_, dtype, shape, layout);
    Values values(tensor.view().elements());
    std::ranges::generate(values, [&] { return static_cast<double>(generator_() % 2048) / 1024 - 1; });
    tensor.write(values);
    return tensor.view();
  }

  TensorView states(std::int64_t rows) {
    return random(DType::float32, {rows, kHeads, test_.keys, test_.values}, test_.state_layout);
  }

  TensorView output() { return random(test_.dtype, {1, kTokens, kHeads, test_.values}); }

  SlotCase test_;
  bool on_gpu_;
  Backend host_;
  std::minstd_rand generator_{1};
  std::array<std::uint8_t, 4> history_{1, 0, 1, 1};
  std::list<GuardedTensor> tensors_;
  Sequences sequences_;
};

template <class Run>
std::vector<Values> results_of(const SlotCase& test, bool on_gpu, Run run) {
  emulator::set_device(9, 1);
  Calls calls(test, on_gpu);
  run(calls);
  return calls.read();
}

template <class Run>
void expect_like_the_cpu(const SlotCase& test, Run run) {
  const std::vector<Values> got = results_of(test, true, run);
  const std::vector<Values> want = results_of(test, false, run);
  for (std::size_t index = 0; index < want.size(); ++index) {
    EXPECT_LT(relative_error(got[index], want[index]), test.dtype == DType::float32 ? 2e-6 : 5e-4)
        << "tensor " << index << ", K " << test.keys << ", layout " << static_cast<int>(test.state_layout);
  }
}

void decode(Calls& calls) { calls.decode(); }
void move_states(Calls& calls) { calls.move_states(); }
void update(Calls& calls) { calls.update(4, false); }
void finish_prefill(Calls& calls) { calls.update(5, true); }

TEST(EmulatedSlots, EverySizeAndLayout) {
  for (const Layout layout : {Layout::contiguous, Layout::transposed, Layout::unaligned}) {
    for (const auto& [keys, values] : {std::pair{128, 72}, {136, 36}, {7, 5}}) {
      SlotCase test{.keys = keys, .values = values, .state_layout = layout, .kda = keys != 128};
      expect_like_the_cpu(test, decode);
      test.checkpoints = {1, 2, 4, 5, 7, 7, 8, 8};
      expect_like_the_cpu(test, move_states);
    }
  }
}

TEST(EmulatedSlots, DraftTokensAndCheckpointsOfEveryType) {
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16}) {
    SlotCase test{.keys = 16, .values = 8, .dtype = dtype, .kda = true};
    expect_like_the_cpu(test, update);
    test.checkpoints = {-1, 2, 4, 5, 7, 7, 8, 8};
    expect_like_the_cpu(test, finish_prefill);
    test.slots = {0, 1, 2, 3, 4, 5, -1, 7};
    test.accepted = {1, 2, 1, 2};
    expect_like_the_cpu(test, decode);
    expect_like_the_cpu(test, update);
  }
}

TEST(EmulatedSlots, AlignedConvolutionOfEveryTypeAndLayout) {
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16}) {
    for (const Layout layout : {Layout::contiguous, Layout::transposed, Layout::unaligned}) {
      for (const bool float_pool : {false, true}) {
        // The last block is not full. The empty sequence has no history.
        SlotCase test{.boundaries = {0, 5, 5, 6, 10}, .dtype = dtype, .state_layout = layout, .channels = 1152};
        test.float_pool = float_pool;
        expect_like_the_cpu(test, update);
        test.boundaries = {0, 2, 3, 5, 7};
        test.slots = {0, 1, 2, 3, -1, 5, 6, -1};
        test.accepted = {2, 2, 1, 1};
        test.channels = 128;
        test.float_parameters = true;
        expect_like_the_cpu(test, update);
      }
    }
  }
}

TEST(EmulatedSlots, BadIndicesStayInBounds) {
  SlotCase test{.slots = {kSlots, 1, -kFar, 2}, .checkpoints = {0, 0, kFar, 3, 0, 0, kSlots, -kFar}, .keys = 8};
  expect_like_the_cpu(test, move_states);
  expect_like_the_cpu(test, finish_prefill);
  test.boundaries = {9, -kFar, kFar, 3, 11};
  const auto expect_finite = [&](auto run) {
    for (const Values& values : results_of(test, true, run)) EXPECT_EQ(relative_error(values, values), 0);
  };
  expect_finite(move_states);
  test.slots = {kFar, 0, 1, kSlots, 2, 3, 4, -kFar};
  test.accepted = {kFar, -kFar, 3, 0};
  expect_finite(decode);
  expect_finite(update);
  test.channels = 128;
  expect_finite(update);
}

}  // namespace
}  // namespace deltarelay::testing
