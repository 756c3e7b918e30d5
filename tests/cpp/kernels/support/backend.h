#pragma once

#include <functional>
#include <memory_resource>
#include <ostream>
#include <string>

#include "deltarelay/tensor.h"
#include "interface/delta_rule_kernels.h"
#include "interface/tensor_kernels.h"

namespace deltarelay::testing {

/// A back end under test.
struct Backend {
  std::string name;
  const DeltaRuleKernels* delta_rule = nullptr;
  const TensorKernels* tensor = nullptr;
  bool small_sizes_only = false;      ///< Few heads, about 200 tokens at most, and fewer cases.
  bool sixteen_bit_operands = false;  ///< Products of 16-bit inputs take 16-bit operands, so wider limits apply.

  Device device;  ///< What the views claim.
  /// Where tensors, saved memory and workspace live. The host must be able to read and write it.
  std::pmr::memory_resource* memory = std::pmr::new_delete_resource();
  std::function<void()> synchronize = [] {};  ///< Called before the host touches what a kernel used.

  friend std::ostream& operator<<(std::ostream& stream, const Backend& backend) { return stream << backend.name; }
};

}  // namespace deltarelay::testing
