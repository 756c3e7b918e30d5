#include "cpu/backend.h"

#include "cpu/delta_rule/kernels.h"
#include "cpu/delta_rule/tasks.h"
#include "cpu/tensor_kernels.h"

namespace deltarelay::cpu {
namespace {

template <class Kernels>
const Kernels& kernels_of([[maybe_unused]] InstructionSet instruction_set) {
#if defined(DELTARELAY_X86_TARGETS)
  static const Kernels kAvx512(avx512::kKernels);
  static const Kernels kAvx2(avx2::kKernels);
  if (instruction_set == InstructionSet::avx512) return kAvx512;
  if (instruction_set == InstructionSet::avx2) return kAvx2;
#endif
  static const Kernels kPortable(portable::kKernels);
  return kPortable;
}

}  // namespace

std::vector<InstructionSet> supported_instruction_sets() {
  std::vector<InstructionSet> sets = {InstructionSet::portable};
#if defined(DELTARELAY_X86_TARGETS)
  // Every processor with AVX2 and FMA has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back(InstructionSet::avx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    sets.push_back(InstructionSet::avx512);
  }
#endif
  return sets;
}

const DeltaRuleKernels& delta_rule_kernels(InstructionSet instruction_set) {
  return kernels_of<CpuDeltaRuleKernels>(instruction_set);
}

const TensorKernels& tensor_kernels(InstructionSet instruction_set) {
  return kernels_of<CpuTensorKernels>(instruction_set);
}

}  // namespace deltarelay::cpu
