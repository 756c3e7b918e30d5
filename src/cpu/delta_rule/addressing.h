// Where a chunk's tokens and a chain's states lie in the caller's memory.
#pragma once

#include <cstdint>

#include "cpu/delta_rule/tasks.h"
#include "cpu/simd/window.h"

namespace deltarelay::cpu::DELTARELAY_TARGET {

/// The tokens of one chunk; none for a chunk outside the document.
class Tokens {
 public:
  Tokens(const Document& document, std::int64_t chunk)
      : batch_(document.batch), count_(chunk < 0 ? 0 : clamp_to(document.length - chunk * kTile, kTile)) {
    if (count_ > 0) first_ = document.begin + chunk * kTile;
  }

  [[nodiscard]] int count() const { return count_; }

  /// [tokens, D] of a [B, T, heads, D] view, or [tokens, 1] of a [B, T, heads] view.
  [[nodiscard]] Window rows(const TensorView& view, int head) const {
    if (count_ == 0 || !view.present()) return {};
    const std::int64_t offset = batch_ * view.strides[0] + first_ * view.strides[1] + head * view.strides[2];
    return {static_cast<std::byte*>(view.data) + offset * element_bytes(view.dtype),
            view.dtype,
            count_,
            view.dims == 4 ? static_cast<int>(view.shape[3]) : 1,
            view.strides[1],
            view.dims == 4 ? view.strides[3] : 1};
  }

  /// [1, tokens] of a view with one number for each token and head.
  [[nodiscard]] Window line(const TensorView& view, int head) const { return rows(view, head).transposed(); }

 private:
  std::int64_t batch_;
  std::int64_t first_ = 0;
  int count_;
};

/// A range of strips, each 16 columns of a state.
struct Strips {
  int first = 0;
  int count = 0;

  static Strips all(int columns) { return {0, tiles_for(columns)}; }

  static Strips of(const ChainTask& task, int columns) {
    const int first = tiles_for(columns) * task.part / task.parts;
    return {first, tiles_for(columns) * (task.part + 1) / task.parts - first};
  }

  [[nodiscard]] Window in(const Window& window) const { return window.strips(first, count); }
  [[nodiscard]] Matrix in(Matrix matrix) const { return matrix.strips(first, count); }
};

inline int group_size(const DeltaRuleProblem& problem) { return problem.value_heads / problem.key_heads; }

inline void load_state(Matrix state, const StateRows& states, const Document& document, int head, Strips strips) {
  if (states.holds(document.index)) {
    load_matrix(state, strips.in(Window::of_matrix(states.rows, document.index - states.first_document, head)));
  } else {
    clear(state);
  }
}

inline void store_state(const StateRows& states, const Document& document, int head, Strips strips, Matrix state) {
  if (!states.holds(document.index)) return;
  store_matrix(strips.in(Window::of_matrix(states.rows, document.index - states.first_document, head)), state);
}

/// The state before `segment` in an array of [checkpoint slots, HV] states.
inline Matrix checkpoint(void* states, const DeltaRuleProblem& problem, const Document& document, std::int64_t segment,
                         int head) {
  const int rows = tiles_for(problem.key_dim);
  const int columns = tiles_for(problem.value_dim);
  const std::int64_t index = document.checkpoint_slot(segment) * problem.value_heads + head;
  return {static_cast<Tile*>(states) + index * rows * columns, rows, columns};
}

}  // namespace deltarelay::cpu::DELTARELAY_TARGET
