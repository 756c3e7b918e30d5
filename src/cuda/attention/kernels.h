#pragma once

#include <memory>

#include "cuda/backend.h"
#include "interface/attention_kernels.h"

namespace deltarelay::cuda {

/// A backward may follow a forward of the other family.
const AttentionKernels& attention_kernels(KernelFamily family);

namespace attention {

struct Choice {
  KernelFamily family = KernelFamily::fastest;
  /// From this mean length of the documents, or of their bands, Hopper's backward may take one pass instead of two.
  int long_reach = 3072;
};

std::unique_ptr<AttentionKernels> make_kernels(const Choice& choice);

}  // namespace attention

}  // namespace deltarelay::cuda
