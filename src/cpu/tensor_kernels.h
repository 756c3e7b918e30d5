#pragma once

#include "cpu/delta_rule/tasks.h"
#include "interface/tensor_kernels.h"

namespace deltarelay::cpu {

class CpuTensorKernels final : public TensorKernels {
 public:
  explicit CpuTensorKernels(const TargetKernels& target) : target_(target) {}

  void affine(const AffineParams& params, const Execution& execution) const override;
  void copy(const TensorView& destination, const TensorView& source, const Execution& execution) const override;
  void zero(const TensorView& destination, const Execution& execution) const override;
  void upload(const TensorView& destination, const void* source, const Execution& execution) const override;

 private:
  const TargetKernels& target_;
};

}  // namespace deltarelay::cpu
