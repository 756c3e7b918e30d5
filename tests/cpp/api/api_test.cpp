#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "deltarelay/deltarelay.h"
#include "test_memory.h"

namespace deltarelay {
namespace {

/// With q = k = 1, beta = 1/2 and no decay, each output is the mean of its value and the output before.
DeltaRuleForward running_mean(Memory& memory, const std::vector<float>& values) {
  const std::int64_t tokens = std::ssize(values);
  return {.inputs = {.q = memory.tensor({1, tokens, 1, 1}, {1}),
                     .k = memory.tensor({1, tokens, 1, 1}, {1}),
                     .v = memory.tensor({1, tokens, 1, 1}, values),
                     .g = memory.tensor({1, tokens, 1}, {0}),
                     .beta = memory.tensor({1, tokens, 1}, {0.5})},
          .output = memory.tensor({1, tokens, 1, 1})};
}

/// Runs a forward, and the backward of the sum of its outputs. Returns the gradient of v.
std::vector<float> train(Memory& memory, DeltaRuleForward forward) {
  const std::int64_t tokens = forward.output.shape[1];
  forward.save_for_backward = true;
  forward.saved = memory.buffer(saved_bytes(forward));
  memory.run_with_workspace(forward);
  const DeltaRuleBackward backward{.inputs = forward.inputs,
                                   .saved = forward.saved,
                                   .grad_output = memory.tensor({1, tokens, 1, 1}, {1}),
                                   .grad_q = memory.tensor({1, tokens, 1, 1}),
                                   .grad_k = memory.tensor({1, tokens, 1, 1}),
                                   .grad_v = memory.tensor({1, tokens, 1, 1}),
                                   .grad_g = memory.tensor({1, tokens, 1}),
                                   .grad_beta = memory.tensor({1, tokens, 1})};
  memory.run_with_workspace(backward);
  return values_of(backward.grad_v);
}

TEST(Api, RunsAForwardAndABackward) {
  Memory memory;
  DeltaRuleForward forward = running_mean(memory, {8, 4, 2, 1});
  ASSERT_EQ(state_shape(forward), (StateShape{1, 1, 1, 1}));
  forward.final_state = memory.tensor({1, 1, 1, 1});
  expect_near(train(memory, forward), {0.9375, 0.875, 0.75, 0.5});
  expect_near(values_of(forward.output), {4, 4, 3, 2});
  expect_near(values_of(forward.final_state), {2});
}

TEST(Api, RunsOnRanksThatAreThreads) {
  std::vector<std::int64_t> boundaries{0, 4};
  const TensorView cu_seqlens = TensorView::contiguous(boundaries.data(), DType::int64, {}, {2});
  const std::vector<float> values{8, 4, 2, 1};
  const std::vector<float> gradients{0.9375, 0.875, 0.75, 0.5};
  const auto work = [&](const std::shared_ptr<Communicator>& communicator) {
    const Context context(cu_seqlens, communicator);
    const Range shard = context.shard()[0];
    Memory memory;
    DeltaRuleForward forward = running_mean(memory, {values.begin() + shard.begin, values.begin() + shard.end});
    forward.inputs.context = &context;
    expect_near(train(memory, forward), {gradients.begin() + shard.begin, gradients.begin() + shard.end});
    const Gather gather{.context = &context, .local = forward.output, .whole = memory.tensor({1, 4, 1, 1})};
    memory.run_with_workspace(gather);
    expect_near(values_of(gather.whole), {4, 4, 3, 2});
  };
  std::vector<std::future<void>> ranks;
  for (const auto& communicator : make_thread_communicators(3)) {
    ranks.push_back(std::async(std::launch::async, work, communicator));
  }
  for (std::future<void>& rank : ranks) rank.get();
}

TEST(Api, ARankThatNeverComesFailsTheOthers) {
  std::vector<std::int32_t> boundaries{0, 4};
  const TensorView cu_seqlens = TensorView::contiguous(boundaries.data(), DType::int32, {}, {2});
  const auto communicators = make_thread_communicators(2, std::chrono::milliseconds(20));
  EXPECT_THROW(Context(cu_seqlens, communicators[0]), RuntimeError);
  EXPECT_THROW(Context(cu_seqlens, communicators[1]), RuntimeError);
}

TEST(Api, BadCallsWriteNothing) {
  using Change = std::function<void(DeltaRuleForward&, Execution&)>;
  const std::vector<std::pair<std::string, Change>> changes{
      {"workspace must hold at least", [](auto&, auto& execution) { --execution.workspace.bytes; }},
      {"workspace must be aligned",
       [](auto& call, auto& execution) { execution.workspace.data = static_cast<char*>(call.saved.data) + 4; }},
      {"threads must be at least 0", [](auto&, auto& execution) { execution.threads = -1; }},
      {"saved must hold at least", [](auto& call, auto&) { call.saved = {}; }},
      {"output must have shape", [](auto& call, auto&) { call.output.shape[1] = 3; }},
      {"output must be float32 like v", [](auto& call, auto&) { call.output.dtype = DType::float16; }},
      {"output is written, so it must not repeat", [](auto& call, auto&) { call.output.strides[1] = 0; }},
      {"output is written, so it must have memory of its own", [](auto& call, auto&) { call.inputs.v = call.output; }},
      {"final_state must have shape", [](auto& call, auto&) { call.final_state = call.inputs.q; }},
      {"q must have memory", [](auto& call, auto&) { call.inputs.q.data = nullptr; }},
      {"g must be on cpu like k", [](auto& call, auto&) { call.inputs.g.device.type = DeviceType::cuda; }}};
  for (const auto& [message, change] : changes) {
    Memory memory;
    DeltaRuleForward call = running_mean(memory, std::vector<float>(500, 1));
    const TensorView output = call.output;
    call.save_for_backward = true;
    call.saved = memory.buffer(saved_bytes(call));
    Execution execution{.workspace = memory.buffer(workspace_bytes(call))};
    change(call, execution);
    try {
      run(call, execution);
      ADD_FAILURE() << "no error for: " << message;
    } catch (const std::invalid_argument& error) {
      EXPECT_TRUE(std::string(error.what()).starts_with("chunk_gated_delta_rule: " + message)) << error.what();
    }
    EXPECT_EQ(values_of(output), std::vector<float>(500, kUnwritten)) << message;
  }
}

TEST(Api, AShortCallBoundsWhatALongOneSaves) {
  Memory memory;
  DeltaRuleForward call = running_mean(memory, {1});
  const std::size_t exact = saved_bytes(running_mean(memory, std::vector<float>(5000, 1)));
  EXPECT_GE(saved_size(call).bytes(5000), exact);
  EXPECT_LE(saved_size(call).bytes(5000), exact + exact / 10);

  std::array<std::int64_t, 2> boundaries{0, 1};
  const Context context(TensorView::contiguous(boundaries.data(), DType::int64, {}, {2}),
                        make_thread_communicators(1).front(), {});
  call.inputs.context = &context;
  EXPECT_NO_THROW(saved_bytes(call));
  EXPECT_THROW(saved_size(call), ValueError);
}

TEST(Api, AGpuThatIsNotThereIsNamed) {
  Memory memory;
  DeltaRuleForward call = running_mean(memory, {1});
  DeltaRuleInputs& inputs = call.inputs;
  for (TensorView* view : {&inputs.q, &inputs.k, &inputs.v, &inputs.g, &inputs.beta, &call.output}) {
    view->device = {DeviceType::cuda, static_cast<int>(system_info().cuda_devices.size())};
  }
  EXPECT_THROW(run(call, {}), ValueError);
}

}  // namespace
}  // namespace deltarelay
