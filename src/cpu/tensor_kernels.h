#pragma once

#include "cpu/affine.h"
#include "cpu/instruction_sets.h"
#include "interface/tensor_kernels.h"

namespace deltarelay::cpu {

const TensorKernels& tensor_kernels(InstructionSet instruction_set);

class CpuTensorKernels final : public TensorKernels {
 public:
  explicit CpuTensorKernels(const tensor::AffineKernels& target) : target_(target) {}

  void affine(const AffineParams& params, const Execution& execution) const override;
  void copy(const TensorView& destination, const TensorView& source, const Execution& execution) const override;
  void zero(const TensorView& destination, const Execution& execution) const override;
  void upload(const TensorView& destination, const void* source, const Execution& execution) const override;
  void run(const CompareParams& params, const Execution& execution) const override;
  void run(const SpoilParams& params, const Execution& execution) const override;

 private:
  const tensor::AffineKernels& target_;
};

}  // namespace deltarelay::cpu
