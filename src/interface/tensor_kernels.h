// Copies and compositions, as each back end implements them. On a GPU no method waits for the device.
#pragma once

#include "deltarelay/tensor.h"
#include "interface/findings.h"

namespace deltarelay {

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
  /// From pageable host memory, which may be reused on return, to contiguous memory of this device. Elements have 4 or
  /// 8 bytes.
  virtual void upload(const TensorView& destination, const void* source, const Execution& execution) const = 0;
  virtual void run(const CompareParams& params, const Execution& execution) const = 0;
  virtual void run(const SpoilParams& params, const Execution& execution) const = 0;
};

}  // namespace deltarelay
