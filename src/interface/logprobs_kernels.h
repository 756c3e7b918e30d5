// The kernels of the targets' log-probabilities, as each back end implements them. They take the public calls, after
// validation. There may be no rows, but V is at least 1. Only on the CPU are the targets known to be below V.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/integers.h"
#include "deltarelay/logprobs.h"
#include "interface/row_offsets.h"

namespace deltarelay {

inline RowOffsets<4> rows_of(const LogprobsForward& call) {
  return {{&call.inputs.logits, &call.inputs.targets, &call.logsumexp, &call.output}, call.inputs.targets.dims};
}

inline RowOffsets<5> rows_of(const LogprobsBackward& call) {
  return {{&call.inputs.logits, &call.inputs.targets, &call.logsumexp, &call.grad_output, &call.grad_logits},
          call.inputs.targets.dims};
}

constexpr std::int64_t target_at(const LogprobsInputs& inputs, std::int64_t offset) {
  return integers_of(inputs.targets).at(0, offset);
}

/// A row's logsumexp is `maximum + rest`.
struct Logsumexp {
  float maximum = 0;
  float rest = 0;

  static constexpr Logsumexp load(const TensorView& view, std::int64_t offset) {
    const float* const parts = static_cast<const float*>(view.data) + offset;
    return {parts[0], parts[column_stride(view)]};
  }

  constexpr void store(const TensorView& view, std::int64_t offset) const {
    float* const parts = static_cast<float*>(view.data) + offset;
    parts[0] = maximum;
    parts[column_stride(view)] = rest;
  }
};

class LogprobsKernels {
 public:
  virtual ~LogprobsKernels() = default;

  /// Only the forward needs a workspace.
  [[nodiscard]] virtual std::size_t workspace_bytes(const LogprobsForward& call) const = 0;

  virtual void run(const LogprobsForward& call, const Execution& execution) const = 0;
  virtual void run(const LogprobsBackward& call, const Execution& execution) const = 0;
};

}  // namespace deltarelay
