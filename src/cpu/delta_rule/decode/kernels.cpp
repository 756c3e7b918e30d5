// Hands each head of each sequence to a thread, and moves states between a pool and rows.
#include "cpu/delta_rule/decode/kernels.h"

#include <algorithm>

#include "cpu/delta_rule/decode/step.h"
#include "cpu/huge_pages.h"
#include "cpu/tables.h"
#include "cpu/tensor_kernels.h"
#include "cpu/threads.h"

namespace deltarelay::cpu {
namespace decode {

DELTARELAY_DECLARE_TABLES(StepKernels);

namespace {

int padded(int count) { return (count + kRowMultiple - 1) / kRowMultiple * kRowMultiple; }

std::size_t scratch_floats(const DeltaRuleProblem& problem) {
  return static_cast<std::size_t>(padded(problem.key_dim)) * padded(problem.value_dim);
}

Strided strided(const TensorView& view, std::int64_t offset, int channel_dim) {
  if (!view.present()) return {};
  return {static_cast<std::byte*>(view.data) + offset * element_bytes(view.dtype), view.dtype,
          channel_dim < view.dims ? view.strides[channel_dim] : 0};
}

/// One head of one sequence. Its state moves from slot to slot, and through scratch memory where it has no slot or the
/// slot's rows are not whole vectors.
class Chain {
 public:
  Chain(const DecodeParams& params, const Sequence& sequence, int head, float* scratch)
      : params_(params),
        sequence_(sequence),
        head_(head),
        keys_inner_(keys_are_inner(params.source.present() ? params.source : params.destination)),
        rows_(keys_inner_ ? params.problem.value_dim : params.problem.key_dim),
        columns_(keys_inner_ ? params.problem.key_dim : params.problem.value_dim),
        scratch_{scratch, padded(columns_)} {}

  void run(Step* step) const {
    State state = load(slot(params_.source, sequence_.first_slot));
    for (std::int64_t index = 0; index < sequence_.length; ++index) {
      const Slot destination = slot(params_.destination, params_.sequences.slot_after(sequence_, index));
      const State next = is_direct(destination) ? destination.state : scratch_;
      step(params_.problem, token(index), keys_inner_, state, next);
      state = next;
      store(destination, state);
    }
    if (sequence_.length == 0) store(slot(params_.destination, sequence_.last_slot), state);
  }

 private:
  struct Slot {
    State state;
    std::int64_t column_stride = 0;
  };

  [[nodiscard]] Slot slot(const TensorView& states, std::int64_t index) const {
    if (!states.present() || index == kNoSlot) return {};
    float* const data = static_cast<float*>(states.data) + index * states.strides[0] + head_ * states.strides[1];
    return {{data, states.strides[keys_inner_ ? 3 : 2]}, states.strides[keys_inner_ ? 2 : 3]};
  }

  [[nodiscard]] bool is_direct(const Slot& slot) const {
    return slot.column_stride == 1 && columns_ == padded(columns_);
  }

  void copy(const Slot& to, const Slot& from) const {
    for (int row = 0; row < rows_; ++row) {
      for (int column = 0; column < columns_; ++column) {
        to.state.data[row * to.state.row_stride + column * to.column_stride] =
            from.state.data[row * from.state.row_stride + column * from.column_stride];
      }
    }
  }

  [[nodiscard]] State load(const Slot& source) const {
    if (is_direct(source)) return source.state;
    std::fill_n(scratch_.data, rows_ * scratch_.row_stride, 0.0F);
    if (source.state.data != nullptr) copy({scratch_, 1}, source);
    return scratch_;
  }

  void store(const Slot& destination, State state) const {
    if (destination.state.data != nullptr && destination.state.data != state.data) copy(destination, {state, 1});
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

  const DecodeParams& params_;
  const Sequence& sequence_;
  int head_;
  bool keys_inner_;
  int rows_;
  int columns_;
  State scratch_;
};

/// One row of [rows, HV, K, V].
TensorView row_of(const TensorView& states, std::int64_t row) { return states.slice(0, row, row + 1); }

class Kernels final : public DecodeKernels {
 public:
  explicit Kernels(const StepKernels& table) : step_(table.step) {}

  [[nodiscard]] std::size_t workspace_bytes(const DecodeParams& params, int threads) const override {
    return thread_count(threads) * scratch_floats(params.problem) * sizeof(float);
  }

  void run(const DecodeParams& params, const Execution& execution) const override {
    const Sequences& sequences = params.sequences;
    const int heads = params.problem.value_heads;
    if (params.destination.data != params.source.data) prefer_huge_pages(params.destination);
    parallel_for(sequences.count * heads, thread_count(execution.threads), [&](std::int64_t task, int thread) {
      const Sequence sequence = sequences[task / heads];
      float* const scratch = static_cast<float*>(execution.workspace.data) + thread * scratch_floats(params.problem);
      if (!sequence.padding) Chain(params, sequence, static_cast<int>(task % heads), scratch).run(step_);
    });
    zero_padding(sequences, sequences.count_with_tail(), params.output, execution);
  }

  void run(const GatherParams& params, const Execution& execution) const override {
    for (std::int64_t index = 0; index < params.sequences.count; ++index) {
      const std::int64_t slot = params.sequences[index].first_slot;
      if (slot == kNoSlot) {
        tensor_.zero(row_of(params.rows, index), execution);
      } else {
        copy_state(row_of(params.rows, index), row_of(params.pool, slot), execution);
      }
    }
  }

  void run(const ScatterParams& params, const Execution& execution) const override {
    for (std::int64_t index = 0; index < params.sequences.count; ++index) {
      const std::int64_t slot = params.sequences[index].last_slot;
      if (slot != kNoSlot) copy_state(row_of(params.pool, slot), row_of(params.rows, index), execution);
    }
    zero_padding(params.sequences, params.sequences.count, params.output, execution);
  }

  void run(const CutParams& params, const Execution& /*execution*/) const override {
    for (std::int64_t piece = 0; piece < params.boundaries.shape[0]; ++piece) {
      static_cast<std::int64_t*>(params.boundaries.data)[piece] = params.sequences.piece_boundary(piece);
    }
  }

  void run(const FoldParams& params, const Execution& execution) const override {
    const Sequences& sequences = params.sequences;
    for (std::int64_t index = 0; index < sequences.count; ++index) {
      const Sequence sequence = sequences[index];
      TensorView state = row_of(params.first_states, index);
      for (std::int64_t stop = 0; stop < sequences.stops(sequence); ++stop) {
        const std::int64_t piece = sequences.first_piece(index) + stop;
        const TensorView next = row_of(params.states, piece);
        tensor_.affine({row_of(params.transitions, piece), state, next, next}, execution);
        state = next;
        const std::int64_t slot = sequences.stop_slot(sequence, stop);
        if (slot != kNoSlot) copy_state(row_of(params.pool, slot), state, execution);
      }
    }
  }

 private:
  /// A copy runs along the last dimension.
  void copy_state(const TensorView& to, const TensorView& from, const Execution& execution) const {
    const int inner = keys_are_inner(to) ? 2 : 3;
    tensor_.copy(to.transpose(inner, 3), from.transpose(inner, 3), execution);
  }

  void zero_padding(const Sequences& sequences, std::int64_t count, const TensorView& output,
                    const Execution& execution) const {
    for (std::int64_t index = 0; index < count; ++index) {
      const Sequence sequence = sequences[index];
      if (!sequence.padding) continue;
      tensor_.zero(output.select(0, sequence.row).slice(0, sequence.begin, sequence.begin + sequence.length),
                   execution);
    }
  }

  const TensorKernels& tensor_ = tensor_kernels(InstructionSet::portable);  ///< Every set copies and zeroes alike.
  Step* step_;
};

}  // namespace
}  // namespace decode

const DecodeKernels& decode_kernels(InstructionSet instruction_set) {
  return kernels_for<decode::Kernels, decode::kTables>(instruction_set);
}

}  // namespace deltarelay::cpu
