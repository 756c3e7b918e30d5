// A server's steps on one pool and one workspace: prefill with a checkpoint, a cache hit, and draft tokens. With
// q = k = 1, beta = 1/2 and no decay, each output is the mean of its value and the output before.
#include <deltarelay/deltarelay.h>

#include <cmath>
#include <cstdio>
#include <memory_resource>
#include <vector>

using namespace deltarelay;

namespace {

using Floats = std::vector<float>;
using Indices = std::vector<std::int64_t>;

TensorView view(Floats& data, std::initializer_list<std::int64_t> shape) {
  return TensorView::contiguous(data.data(), DType::float32, {}, shape);
}

TensorView view(Indices& data, std::initializer_list<std::int64_t> shape) {
  return TensorView::contiguous(data.data(), DType::int64, {}, shape);
}

class Server {
 public:
  Server() {
    const std::size_t bytes = workspace_bound({.rule = DeltaRule::gdn,
                                               .dtype = DType::float32,
                                               .key_heads = 1,
                                               .value_heads = 1,
                                               .key_dim = 1,
                                               .value_dim = 1,
                                               .tokens = 256,
                                               .sequences = 4,
                                               .checkpoint_every = 2});
    execution_.workspace = {memory_.allocate(bytes, Buffer::kAlignment), bytes};
  }

  /// `Call` is `DeltaRulePrefill` or `DeltaRuleDecode`.
  template <class Call>
  Floats step(Floats values, Indices boundaries, const Slots& slots) {
    const std::int64_t tokens = std::ssize(values);
    Floats ones(tokens, 1), zeros(tokens, 0), halves(tokens, 0.5), output(tokens);
    const DeltaRuleInputs inputs{.q = view(ones, {1, tokens, 1, 1}),
                                 .k = view(ones, {1, tokens, 1, 1}),
                                 .v = view(values, {1, tokens, 1, 1}),
                                 .g = view(zeros, {1, tokens, 1}),
                                 .beta = view(halves, {1, tokens, 1}),
                                 .initial_state = view(pool_, {std::ssize(pool_), 1, 1, 1}),
                                 .cu_seqlens = view(boundaries, {std::ssize(boundaries)})};
    run(Call{inputs, slots, view(output, {1, tokens, 1, 1})}, execution_);
    return output;
  }

  void copy_slot(std::size_t to, std::size_t from) { pool_.at(to) = pool_.at(from); }

 private:
  Floats pool_ = Floats(8);
  std::pmr::monotonic_buffer_resource memory_;
  Execution execution_;
};

bool agree(const char* step, const Floats& got, const Floats& want) {
  for (std::size_t token = 0; token < want.size(); ++token) {
    if (std::abs(got.at(token) - want[token]) < 1e-5) continue;
    std::printf("%s, token %zu: expected %g, got %g\n", step, token, want[token], got[token]);
    return false;
  }
  return true;
}

}  // namespace

int main() {
  Server server;

  // Two prompts, in slots 0 and 1. The first also leaves its state after two tokens in slot 7.
  Indices slots{0, 1}, checkpoints{7, -1};
  const Floats prompts = server.step<DeltaRulePrefill>(
      {8, 12, 2, 6}, {0, 3, 4},
      {.state_indices = view(slots, {2}), .checkpoint_indices = view(checkpoints, {2, 1}), .checkpoint_every = 2});

  // A third request starts with the same two tokens.
  server.copy_slot(2, 7);
  Indices own{2};
  const Floats hit = server.step<DeltaRulePrefill>({4}, {0, 1}, {.state_indices = view(own, {1})});

  // The first request verifies three tokens, of which two are accepted, and goes on.
  Indices drafts{0, 3, 4}, accepted{2};
  const Floats verified = server.step<DeltaRuleDecode>({1, 5, 100}, {0, 3}, {.state_indices = view(drafts, {1, 3})});
  const Floats next = server.step<DeltaRuleDecode>(
      {10}, {0, 1}, {.state_indices = view(drafts, {1, 3}), .num_accepted_tokens = view(accepted, {1})});

  if (!(agree("prefill", prompts, {4, 8, 5, 3}) && agree("cache hit", hit, {6}) &&
        agree("drafts", verified, {3, 4, 52}) && agree("decoding", next, {7}))) {
    return 1;
  }
  std::puts("prefill, a cache hit and drafts give the running mean");
}
