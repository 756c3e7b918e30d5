// The arithmetic on one row of logits, once for each instruction set.
#pragma once

#include <cstdint>

#include "cpu/strided_row.h"
#include "interface/logprobs_kernels.h"

namespace deltarelay::cpu::logprobs {

struct RowKernels {
  /// Returns the target's log-probability.
  float (*forward)(StridedRow logits, std::int64_t target, Logsumexp& logsumexp);
  /// For a negative target, writes zeros.
  void (*backward)(StridedRow logits, std::int64_t target, Logsumexp logsumexp, float grad, StridedRow grad_logits);
};

}  // namespace deltarelay::cpu::logprobs
