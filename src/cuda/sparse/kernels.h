#pragma once

#include <cstdint>

#include "cuda/backend.h"
#include "interface/sparse_kernels.h"

namespace deltarelay::cuda {

SparseKernels sparse_kernels(KernelFamily family);

namespace sparse {

/// Every pass takes a slice of the queries at a time, so that its lists and scores are linear in the tokens.
struct Choice {
  KernelFamily family = KernelFamily::fastest;
  int most_queries = 8192;
  /// A slice's memory, and the float32 sums of the keys' gradients, may take this much, and more with many keys.
  std::int64_t least_bytes = std::int64_t{256} << 20;
};

/// For each of the five passes.
template <class Params>
class Kernel final : public SparseKernel<Params> {
 public:
  constexpr explicit Kernel(const Choice& choice) : choice_(choice) {}

  [[nodiscard]] std::size_t workspace_bytes(const Params& params, int threads) const override;
  void run(const Params& params, const Execution& execution) const override;

 private:
  Choice choice_;
};

}  // namespace sparse
}  // namespace deltarelay::cuda
