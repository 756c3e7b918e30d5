// The interfaces that each back end implements. A `workspace_bytes` reads its parameters' sizes, types, strides and
// alignment, and never the memory behind them. On a GPU no method waits for the device.
#pragma once

#include <cstddef>

#include "deltarelay/tensor.h"
#include "interface/delta_rule_params.h"

namespace deltarelay {

class DeltaRuleKernels {
 public:
  virtual ~DeltaRuleKernels() = default;

  /// Depends on sizes, types, options and the device alone.
  [[nodiscard]] virtual std::size_t saved_bytes(const DeltaRuleProblem& problem) const = 0;

  /// The size of `SharedSummary::ranges`, or 0 where these kernels have nothing to share.
  [[nodiscard]] virtual std::size_t range_summary_bytes(const DeltaRuleProblem& /*problem*/) const { return 0; }

  // `threads` is `Execution::threads` of the call that follows.
  [[nodiscard]] virtual std::size_t workspace_bytes(const DeltaRuleForwardParams& params, int threads) const = 0;
  [[nodiscard]] virtual std::size_t workspace_bytes(const DeltaRuleBackwardParams& params, int threads) const = 0;
  [[nodiscard]] virtual std::size_t workspace_bytes(const StateSummaryParams& params, int threads) const = 0;
  [[nodiscard]] virtual std::size_t workspace_bytes(const GradientSummaryParams& params, int threads) const = 0;

  virtual void run(const DeltaRuleForwardParams& params, const Execution& execution) const = 0;
  virtual void run(const DeltaRuleBackwardParams& params, const Execution& execution) const = 0;
  virtual void run(const StateSummaryParams& params, const Execution& execution) const = 0;
  virtual void run(const GradientSummaryParams& params, const Execution& execution) const = 0;
};

/// result = matrix @ operand + offset at full float32 accuracy, over two leading batch dimensions.
/// `result` may be `offset` itself, and overlaps nothing else.
struct AffineParams {
  TensorView matrix;   ///< [N, HV, K, K]; absent for the identity.
  TensorView operand;  ///< [N, HV, K, columns]; absent for zero.
  TensorView offset;   ///< [N, HV, K, columns]; absent for zero.
  TensorView result;   ///< [N, HV, K, columns]
};

/// The small steps between the large kernels. They take any strides, and need no workspace.
class TensorKernels {
 public:
  virtual ~TensorKernels() = default;

  virtual void affine(const AffineParams& params, const Execution& execution) const = 0;
  /// Between views of one shape and type on this device.
  virtual void copy(const TensorView& destination, const TensorView& source, const Execution& execution) const = 0;
  virtual void zero(const TensorView& destination, const Execution& execution) const = 0;
  /// From pageable host memory, which may be reused on return, to contiguous memory of this device.
  virtual void upload(const TensorView& destination, const void* source, const Execution& execution) const = 0;
};

}  // namespace deltarelay
