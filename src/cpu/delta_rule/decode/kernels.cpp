// Hands each head of each sequence to a thread, and moves states between a pool and rows.
#include "cpu/delta_rule/decode/kernels.h"

#include <algorithm>
#include <array>

#include "cpu/delta_rule/decode/step.h"
#include "cpu/delta_rule/padding.h"
#include "cpu/huge_pages.h"
#include "cpu/tables.h"
#include "cpu/tensor_kernels.h"
#include "cpu/threads.h"

namespace deltarelay::cpu {
namespace decode {

DELTARELAY_DECLARE_TABLES(StepKernels);

namespace {

int padded(int count) { return (count + kRowMultiple - 1) / kRowMultiple * kRowMultiple; }

std::size_t state_floats(const DeltaRuleProblem& problem) {
  return static_cast<std::size_t>(padded(problem.key_dim)) * padded(problem.value_dim);
}

/// For each thread. A tree keeps every token's state, unrounded.
std::size_t scratch_floats(const DecodeParams& params) {
  const std::int64_t states = std::min(params.options.draft_parents.shape[1], params.problem.tokens);
  return std::max<std::int64_t>(states, 1) * state_floats(params.problem);
}

Strided strided(const TensorView& view, std::int64_t offset, int channel_dim) {
  if (!view.present()) return {};
  return {static_cast<std::byte*>(view.data) + offset * element_bytes(view.dtype), view.dtype,
          channel_dim < view.dims ? view.strides[channel_dim] : 0};
}

/// One head of one sequence. Its state moves from slot to slot, and through scratch memory where it has no slot or the
/// slot's rows are not whole vectors of float32.
class Chain {
 public:
  Chain(const StepKernels& kernels, const DecodeParams& params, const Sequence& sequence, int head, float* scratch)
      : kernels_(kernels),
        params_(params),
        requests_{params.sequences, params.options},
        sequence_(sequence),
        head_(head),
        keys_inner_(keys_are_inner(params.source.present() ? params.source : params.destination)),
        rows_(keys_inner_ ? params.problem.value_dim : params.problem.key_dim),
        columns_(keys_inner_ ? params.problem.key_dim : params.problem.value_dim),
        scratch_(scratch) {}

  void run() const {
    State state = load(slot(state_at(params_.source, sequence_.first_slot)));
    for (std::int64_t index = 0; index < sequence_.length; ++index) {
      if (const std::int64_t parent = requests_.parent(sequence_, index); parent != index - 1) {
        state = place(slot_after(parent), parent);
      }
      const Slot destination = slot_after(index);
      const State next = place(destination, index);
      kernels_.step(params_.problem, token(index), keys_inner_, state, next);
      state = next;
      store(destination, state);
    }
    if (sequence_.length == 0) store(slot(state_at(params_.destination, sequence_.last_slot)), state);
  }

 private:
  [[nodiscard]] Slot slot(const TensorView& state) const {
    if (!state.present()) return {};
    void* const data = static_cast<std::byte*>(state.data) + head_ * state.strides[1] * element_bytes(state.dtype);
    return {{data, state.dtype, columns_, state.strides[keys_inner_ ? 2 : 3]}, state.strides[keys_inner_ ? 3 : 2]};
  }

  [[nodiscard]] Slot slot_after(std::int64_t token) const {
    return slot(requests_.state_after(params_.destination, sequence_, token));
  }

  /// Where the arithmetic finds the state that belongs in `slot` after a token.
  [[nodiscard]] State place(const Slot& slot, std::int64_t token) const {
    const StridedRow& row = slot.first_row;
    if (row.stride == 1 && row.dtype == DType::float32 && columns_ == padded(columns_)) {
      return {static_cast<float*>(row.data), slot.row_stride};
    }
    const bool tree = params_.options.draft_parents.present();
    return {scratch_ + (tree ? token * state_floats(params_.problem) : 0), padded(columns_)};
  }

  [[nodiscard]] State load(const Slot& source) const {
    const State state = place(source, 0);
    if (source.first_row.data == nullptr) {
      std::fill_n(state.data, rows_ * state.row_stride, 0.0F);
    } else if (source.first_row.data != state.data) {
      kernels_.widen(state, source, rows_);
    }
    return state;
  }

  void store(const Slot& destination, State state) const {
    const void* const data = destination.first_row.data;
    if (data != nullptr && data != state.data) kernels_.narrow(destination, state, rows_);
  }

  [[nodiscard]] Token token(std::int64_t index) const {
    const DeltaRuleProblem& problem = params_.problem;
    const int key_head = head_ / (problem.value_heads / problem.key_heads);
    const auto of_token = [&](const TensorView& view, int head) {
      return strided(view, sequence_.offset(view, index) + head * view.strides[2], 3);
    };
    const auto of_head = [&](const TensorView& view) { return strided(view, head_ * view.strides[0], 1); };
    return {.q = of_token(problem.q, key_head),
            .k = of_token(problem.k, key_head),
            .v = of_token(problem.v, head_),
            .g = of_token(problem.g, head_),
            .beta = of_token(problem.beta, head_),
            .a_log = of_head(problem.a_log),
            .dt_bias = of_head(problem.dt_bias),
            .output = of_token(params_.output, head_)};
  }

  const StepKernels& kernels_;
  const DecodeParams& params_;
  Requests requests_;
  const Sequence& sequence_;
  int head_;
  bool keys_inner_;
  int rows_;
  int columns_;
  float* scratch_;
};

class Kernels final : public DecodeKernels {
 public:
  explicit Kernels(const StepKernels& table) : table_(table) {}

  [[nodiscard]] std::size_t workspace_bytes(const DecodeParams& params, int threads) const override {
    return thread_count(threads) * scratch_floats(params) * sizeof(float);
  }

  void run(const DecodeParams& params, const Execution& execution) const override {
    const Requests requests{params.sequences, params.options};
    const int heads = params.problem.value_heads;
    if (params.destination.data != params.source.data) prefer_huge_pages(params.destination);
    parallel_for(params.sequences.count * heads, thread_count(execution.threads), [&](std::int64_t task, int thread) {
      const Sequence sequence = requests[task / heads];
      float* const scratch = static_cast<float*>(execution.workspace.data) + thread * scratch_floats(params);
      if (!sequence.padding) Chain(table_, params, sequence, static_cast<int>(task % heads), scratch).run();
    });
    zero_padding(requests, params.sequences.count_with_tail(), params.output, execution);
  }

  void run(const GatherParams& params, const Execution& execution) const override {
    for (std::int64_t index = 0; index < params.sequences.count; ++index) {
      const std::int64_t slot = Requests{params.sequences, {}}[index].first_slot;
      if (slot == kNoSlot) {
        tensor_.zero(state_at(params.rows, index), execution);
      } else {
        copy_state(state_at(params.rows, index), state_at(params.pool, slot), execution);
      }
    }
  }

  void run(const ScatterParams& params, const Execution& execution) const override {
    for (std::int64_t index = 0; index < params.sequences.count; ++index) {
      const std::int64_t slot = Requests{params.sequences, {}}[index].last_slot;
      if (slot != kNoSlot && params.rows.present())
        copy_state(state_at(params.pool, slot), state_at(params.rows, index), execution);
    }
    if (params.output.present()) zero_padding({params.sequences, {}}, params.sequences.count, params.output, execution);
  }

 private:
  /// Through float32, along the destination's denser dimension.
  void copy_state(const TensorView& to, const TensorView& from, const Execution& execution) const {
    constexpr int kRun = 256;
    const int inner = keys_are_inner(to) ? 2 : 3;
    const int outer = 5 - inner;
    parallel_for(
        to.shape[1] * to.shape[outer], thread_count(execution.threads), [&](std::int64_t line, int /*thread*/) {
          alignas(64) std::array<float, kRun> run{};
          for (std::int64_t first = 0; first < to.shape[inner]; first += kRun) {
            const auto part = [&](const TensorView& view) -> Slot {
              const std::int64_t offset = line / to.shape[outer] * view.strides[1] +
                                          line % to.shape[outer] * view.strides[outer] + first * view.strides[inner];
              const auto count = static_cast<int>(std::min<std::int64_t>(kRun, to.shape[inner] - first));
              return {{strided(view, offset, inner).data, view.dtype, count, view.strides[inner]}};
            };
            table_.widen({run.data(), kRun}, part(from), 1);
            table_.narrow(part(to), {run.data(), kRun}, 1);
          }
        });
  }

  const TensorKernels& tensor_ = tensor_kernels(InstructionSet::portable);  ///< Every set copies and zeroes alike.
  const StepKernels& table_;
};

}  // namespace
}  // namespace decode

const DecodeKernels& decode_kernels(InstructionSet instruction_set) {
  return kernels_for<decode::Kernels, decode::kTables>(instruction_set);
}

}  // namespace deltarelay::cpu
