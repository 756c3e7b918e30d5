#pragma once

#include "cuda/backend.h"
#include "ops/attention_kernels.h"

namespace deltarelay::cuda {

/// A backward may follow a forward of the other family.
const AttentionKernels& attention_kernels(KernelFamily family);

}  // namespace deltarelay::cuda
