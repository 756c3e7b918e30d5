// The smallest call, on one rank and then on two threads. With q = k = 1, beta = 1/2 and no decay, each output is the
// mean of its value and the output before.
#include <deltarelay/deltarelay.h>

#include <cmath>
#include <cstdio>
#include <future>
#include <memory_resource>
#include <span>
#include <vector>

using namespace deltarelay;

namespace {

std::vector<float> running_mean(std::span<float> values, const Context* context) {
  const std::int64_t tokens = std::ssize(values);
  std::vector<float> ones(tokens, 1), zeros(tokens, 0), halves(tokens, 0.5), output(tokens);
  const auto view = [](float* data, std::initializer_list<std::int64_t> shape) {
    return TensorView::contiguous(data, DType::float32, {DeviceType::cpu}, shape);
  };

  const DeltaRuleForward call{.inputs = {.q = view(ones.data(), {1, tokens, 1, 1}),
                                         .k = view(ones.data(), {1, tokens, 1, 1}),
                                         .v = view(values.data(), {1, tokens, 1, 1}),
                                         .g = view(zeros.data(), {1, tokens, 1}),
                                         .beta = view(halves.data(), {1, tokens, 1}),
                                         .options = {.rule = DeltaRule::gdn},
                                         .context = context},
                              .output = view(output.data(), {1, tokens, 1, 1})};
  const std::size_t bytes = workspace_bytes(call);
  std::pmr::monotonic_buffer_resource memory;
  run(call, {.workspace = {memory.allocate(bytes, Buffer::kAlignment), bytes}});
  return output;
}

std::vector<float> on_two_ranks(std::span<float> values) {
  std::vector<std::int64_t> boundaries{0, std::ssize(values)};
  const TensorView cu_seqlens = TensorView::contiguous(boundaries.data(), DType::int64, {}, {2});

  const auto work = [&](const std::shared_ptr<Communicator>& communicator) {
    const Context context(cu_seqlens, communicator, {.method = "p2p"});
    const Range shard = context.shard().front();
    return running_mean(values.subspan(shard.begin, shard.size()), &context);
  };
  const auto communicators = make_thread_communicators(2);
  auto second = std::async(std::launch::async, work, communicators[1]);
  std::vector<float> output = work(communicators[0]);

  for (const float value : second.get()) output.push_back(value);
  return output;
}

}  // namespace

int main() {
  std::vector<float> values{8, 4, 2, 1};
  for (const std::vector<float>& output : {running_mean(values, nullptr), on_two_ranks(values)}) {
    float mean = 0;
    for (std::size_t token = 0; token < values.size(); ++token) {
      mean = (mean + values[token]) / 2;
      if (std::abs(output.at(token) - mean) < 1e-5) continue;
      std::printf("token %zu: expected %g, got %g\n", token, mean, output[token]);
      return 1;
    }
  }
  std::puts("one rank and two ranks give the running mean");
}
