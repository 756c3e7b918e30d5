// The CUDA back end, present where DELTARELAY_HAS_CUDA is defined. This header needs no CUDA header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "interface/delta_rule_kernels.h"
#include "interface/tensor_kernels.h"

namespace deltarelay::cuda {

/// A build for the machine's own GPUs leaves Hopper's kernels out where it has no use for them.
#ifdef DELTARELAY_WITHOUT_HOPPER
inline constexpr bool kHasHopper = false;
#else
inline constexpr bool kHasHopper = true;
#endif

struct DeviceProperties {
  std::string name;
  int major = 0;
  int minor = 0;
  int multiprocessors = 0;
  std::size_t memory_bytes = 0;
};

/// 0 where there is no driver.
int device_count();
/// Empty unless CUDA failed to count the devices: then its reason, and the driver that this build needs.
const std::string& driver_error();
const DeviceProperties& device_properties(int index);

enum class KernelFamily : std::uint8_t {
  fastest,  ///< The best kernels for the device and the problem.
  general,  ///< The kernels that run on every device from sm_80 on.
};

/// Kernels make their tensors' device current for the call. A backward needs the family of its forward.
const DeltaRuleKernels& delta_rule_kernels(KernelFamily family);
const TensorKernels& tensor_kernels();

}  // namespace deltarelay::cuda
