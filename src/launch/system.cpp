#include "deltarelay/system.h"

#include "cuda/backend.h"
#include "launch/backends.h"

namespace deltarelay {

SystemInfo system_info() {
  SystemInfo info{.version = DELTARELAY_VERSION};
  for (const cpu::InstructionSet instruction_set : cpu::supported_instruction_sets()) {
    info.cpu_instruction_sets.emplace_back(name_of(instruction_set));
  }
  info.cpu_instruction_set = name_of(chosen_instruction_set(Checker("system_info")));
#ifdef DELTARELAY_HAS_CUDA
  info.has_cuda = true;
  info.cuda_error = cuda::driver_error();
  for (int index = 0; index < cuda::device_count(); ++index) {
    const cuda::DeviceProperties& device = cuda::device_properties(index);
    info.cuda_devices.push_back({device.name, device.major, device.minor, device.multiprocessors, device.memory_bytes});
  }
#endif
  return info;
}

}  // namespace deltarelay
