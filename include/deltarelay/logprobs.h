// The log-probability of one target in each row of logits, in float32 arithmetic:
//
//   output = logits[target] - logsumexp(logits)
//
// A negative target gives 0 and a zero gradient, and its row is not read. For a target of V or more, `run` throws on
// the CPU, and on a GPU gives NaN for the row's output and gradient. Calls work as in delta_rule.h.
#pragma once

#include <cstddef>

#include "deltarelay/export.h"
#include "deltarelay/tensor.h"

namespace deltarelay {

/// Tensors have any strides, and lie on the device of the logits.
struct LogprobsInputs {
  TensorView logits;   ///< [..., V]: float32, bfloat16 or float16.
  TensorView targets;  ///< [...]: int32 or int64.
};

struct LogprobsForward {
  LogprobsInputs inputs;
  TensorView output;  ///< float32 [...]
  /// float32 [..., 2]: each row's maximum, and the rest of its logsumexp. One float would round away the rest's digits.
  TensorView logsumexp;
};

/// It needs no workspace.
struct LogprobsBackward {
  LogprobsInputs inputs;   ///< As in the forward.
  TensorView logsumexp;    ///< What the forward wrote. It is only read.
  TensorView grad_output;  ///< float32 [...]
  TensorView grad_logits;  ///< Of the shape and type of the logits, and overwritten. It may be the logits themselves.
};

DELTARELAY_API std::size_t workspace_bytes(const LogprobsForward& call, int threads = 0);
DELTARELAY_API std::size_t workspace_bytes(const LogprobsBackward& call, int threads = 0);

DELTARELAY_API void run(const LogprobsForward& call, const Execution& execution);
DELTARELAY_API void run(const LogprobsBackward& call, const Execution& execution);

}  // namespace deltarelay
