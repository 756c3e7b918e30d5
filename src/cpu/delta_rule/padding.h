#pragma once

#include "cpu/tensor_kernels.h"
#include "interface/requests.h"

namespace deltarelay::cpu {

/// Zeroes the outputs of the padding among the first `count` sequences.
inline void zero_padding(const Requests& requests, std::int64_t count, const TensorView& output,
                         const Execution& execution) {
  const TensorKernels& kernels = tensor_kernels(InstructionSet::portable);  // Every set zeroes alike.
  for (std::int64_t index = 0; index < count; ++index) {
    const Sequence sequence = requests[index];
    if (!sequence.padding) continue;
    kernels.zero(output.select(0, sequence.row).slice(0, sequence.begin, sequence.begin + sequence.length), execution);
  }
}

}  // namespace deltarelay::cpu
