#include "launch/backends.h"

#include <cstdlib>
#include <string>
#include <string_view>

#include "cpu/attention/kernels.h"
#include "cpu/convolution/kernels.h"
#include "cpu/delta_rule/decode/kernels.h"
#include "cpu/delta_rule/kernels.h"
#include "cpu/logprobs/kernels.h"
#include "cpu/norm/kernels.h"
#include "cpu/sparse/kernels.h"
#include "cpu/tensor_kernels.h"
#include "cuda/attention/kernels.h"
#include "cuda/backend.h"
#include "cuda/convolution/kernels.h"
#include "cuda/delta_rule/decode/kernels.h"
#include "cuda/logprobs/kernels.h"
#include "cuda/norm/kernels.h"
#include "cuda/sparse/kernels.h"

namespace deltarelay {
namespace {

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

#ifdef DELTARELAY_HAS_CUDA
cuda::KernelFamily chosen_kernel_family(const Checker& check) {
  const std::string_view name = environment("DELTARELAY_CUDA_KERNELS");
  if (name.empty() || name == "fastest") return cuda::KernelFamily::fastest;
  if (name == "general") return cuda::KernelFamily::general;
  check.fail("DELTARELAY_CUDA_KERNELS must be fastest or general, got '", name, "'");
}

Backend cuda_backend(const Checker& check, Argument argument) {
  static const int device_count = cuda::device_count();
  const Device device = argument.view.device;
  if (!cuda::driver_error().empty()) {
    check.fail(argument.name, " must be on cpu, since CUDA cannot start: ", cuda::driver_error(), ", got ", device);
  }
  if (device.index < 0 || device.index >= device_count) {
    check.fail(argument.name, " must be on one of the ", device_count, " GPUs that the driver offers, got ", device);
  }
  const cuda::DeviceProperties& properties = cuda::device_properties(device.index);
  if (properties.major < 8) {
    check.fail(argument.name, " must be on a GPU of compute capability 8.0 or later, got ", properties.name, " (",
               properties.major, ".", properties.minor, ")");
  }
  const cuda::KernelFamily family = chosen_kernel_family(check);
  return {cuda::delta_rule_kernels(family), cuda::tensor_kernels(),          cuda::convolution_kernels(),
          cuda::decode_kernels(),           cuda::attention_kernels(family), cuda::norm_kernels(),
          cuda::logprobs_kernels(),         &cuda::mixer_kernels(),          cuda::sparse_kernels(family)};
}
#else
Backend cuda_backend(const Checker& check, Argument argument) {
  check.fail(argument.name, " must be on cpu, since deltarelay was built without CUDA, got ", argument.view.device);
}
#endif

}  // namespace

cpu::InstructionSet chosen_instruction_set(const Checker& check) {
  static const std::vector<cpu::InstructionSet> supported = cpu::supported_instruction_sets();
  const std::string_view name = environment("DELTARELAY_CPU_ISA");
  if (name.empty()) return supported.back();
  std::string choices;
  for (const cpu::InstructionSet instruction_set : supported) {
    if (name == name_of(instruction_set)) return instruction_set;
    choices.append(choices.empty() ? "" : ", ").append(name_of(instruction_set));
  }
  check.fail("DELTARELAY_CPU_ISA must be one of ", choices, " on this processor, got '", name, "'");
}

Backend backend_for(const Checker& check, Argument argument) {
  if (argument.view.device.type == DeviceType::cuda) return cuda_backend(check, argument);
  const cpu::InstructionSet instruction_set = chosen_instruction_set(check);
  return {cpu::delta_rule_kernels(instruction_set),  cpu::tensor_kernels(instruction_set),
          cpu::convolution_kernels(instruction_set), cpu::decode_kernels(instruction_set),
          cpu::attention_kernels(instruction_set),   cpu::norm_kernels(instruction_set),
          cpu::logprobs_kernels(instruction_set),    nullptr,
          cpu::sparse_kernels(instruction_set)};
}

}  // namespace deltarelay
