// The recurrence's prefill as one pass, in place on a pool. Everything here has passed validation.
#pragma once

#include <cstddef>

#include "interface/delta_rule_params.h"
#include "interface/requests.h"

namespace deltarelay {

/// A stop's state has the bits of a prefill that ends there, and the stops change no other bit.
struct PrefillParams {
  DeltaRuleProblem problem;
  Sequences sequences;
  SlotOptions options;
  TensorView pool;  ///< [slots, HV, K, V], any of the three float types.
  TensorView output;
  TensorView carried;  ///< Where there are stops: float32 scratch memory [N, HV, K, V].
};

class PrefillKernels {
 public:
  virtual ~PrefillKernels() = default;

  [[nodiscard]] virtual std::size_t workspace_bytes(const PrefillParams& params, int threads) const = 0;
  virtual void run(const PrefillParams& params, const Execution& execution) const = 0;
};

}  // namespace deltarelay
