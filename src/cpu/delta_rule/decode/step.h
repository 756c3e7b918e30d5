// One token of the recurrence on one head, once for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/strided_row.h"
#include "interface/delta_rule_params.h"

namespace deltarelay::cpu::decode {

/// A step reads and writes whole groups of this many floats in each row of a state.
inline constexpr int kRowMultiple = 16;

/// Numbers of any float type; zeros where `data` is null.
struct Strided {
  std::byte* data = nullptr;
  DType dtype = DType::float32;
  std::int64_t stride = 0;
};

struct Token {
  Strided q, k, v, g, beta, a_log, dt_bias, output;
};

/// K rows of V floats, or V rows of K where the keys are inner.
struct State {
  float* data = nullptr;
  std::int64_t row_stride = 0;
};

/// `after` may be `before`.
using Step = void(const DeltaRuleProblem& problem, const Token& token, bool keys_inner, State before, State after);

/// A state in a caller's tensor, in the same order; none where `first_row.data` is null.
struct Slot {
  StridedRow first_row{};
  std::int64_t row_stride = 0;
};

struct StepKernels {
  Step* step;
  /// Also zeroes the rest of each row's last group.
  void (*widen)(State to, const Slot& from, int rows);
  void (*narrow)(const Slot& to, State from, int rows);
};

}  // namespace deltarelay::cpu::decode
