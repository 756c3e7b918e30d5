// The gated norm's kernels, as each back end implements them. They take the public calls, after validation.
// There may be no rows, but D is at least 1.
#pragma once

#include <cstddef>

#include "deltarelay/norm.h"
#include "interface/row_offsets.h"

namespace deltarelay {

inline RowOffsets<3> rows_of(const GatedNormForward& call) {
  return {{&call.inputs.x, &call.inputs.gate, &call.output}, call.inputs.x.dims - 1};
}

inline RowOffsets<5> rows_of(const GatedNormBackward& call) {
  return {{&call.inputs.x, &call.inputs.gate, &call.grad_output, &call.grad_x, &call.grad_gate},
          call.inputs.x.dims - 1};
}

class NormKernels {
 public:
  virtual ~NormKernels() = default;

  /// These depend on no address or stride.
  [[nodiscard]] virtual std::size_t workspace_bytes(const GatedNormForward& call) const = 0;
  [[nodiscard]] virtual std::size_t workspace_bytes(const GatedNormBackward& call) const = 0;

  virtual void run(const GatedNormForward& call, const Execution& execution) const = 0;
  virtual void run(const GatedNormBackward& call, const Execution& execution) const = 0;
};

}  // namespace deltarelay
