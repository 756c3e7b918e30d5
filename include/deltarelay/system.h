#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "deltarelay/export.h"

namespace deltarelay {

struct CudaDeviceInfo {
  std::string name;
  int major = 0;
  int minor = 0;
  int multiprocessors = 0;
  std::size_t memory_bytes = 0;
};

struct SystemInfo {
  std::string version;
  std::vector<std::string> cpu_instruction_sets;  ///< Those that this build and processor run, the widest last.
  std::string cpu_instruction_set;                ///< The one that the next call takes.
  bool has_cuda = false;                          ///< Whether this build holds the CUDA back end.
  std::vector<CudaDeviceInfo> cuda_devices;
  std::string cuda_error;  ///< Why CUDA cannot start, with the driver that this build needs; else empty.
};

DELTARELAY_API SystemInfo system_info();

}  // namespace deltarelay
