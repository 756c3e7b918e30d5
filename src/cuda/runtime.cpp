#include "cuda/runtime.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "cuda/backend.h"
#include "deltarelay/error.h"

namespace deltarelay::cuda {
namespace {

constexpr std::size_t kDefaultSharedBytes = std::size_t{48} * 1024;

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report this failure again
  throw RuntimeError(std::string("CUDA could not ") + action + ": " + cudaGetErrorString(status));
}

void check(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  throw RuntimeError(std::string("CUDA could not ") + action + ": error " + std::to_string(status));
}

/// Looked up at run time, so that the library loads where there is no driver.
template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr), "load the driver");
  if (function == nullptr) throw RuntimeError(std::string("the CUDA driver has no ") + name);
  return reinterpret_cast<Function>(function);
}

#define DELTARELAY_DRIVER_FUNCTION(name) driver_function<decltype(&(name))>(#name)

struct Driver {
  decltype(&cuCtxGetDevice) device_of_context = DELTARELAY_DRIVER_FUNCTION(cuCtxGetDevice);
  decltype(&cuCtxPushCurrent) push = DELTARELAY_DRIVER_FUNCTION(cuCtxPushCurrent);
  decltype(&cuCtxPopCurrent) pop = DELTARELAY_DRIVER_FUNCTION(cuCtxPopCurrent);
  decltype(&cuDevicePrimaryCtxRetain) retain = DELTARELAY_DRIVER_FUNCTION(cuDevicePrimaryCtxRetain);
  decltype(&cuDevicePrimaryCtxRelease) release = DELTARELAY_DRIVER_FUNCTION(cuDevicePrimaryCtxRelease);
  decltype(&cuTensorMapEncodeTiled) encode = DELTARELAY_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

struct Devices {
  std::vector<DeviceProperties> all;
  std::string error;
};

std::string release_of(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

Devices read_devices() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    int version = 0;
    cudaDriverGetVersion(&version);
    return {.error = std::string(cudaGetErrorString(status)) + " (this build needs a driver for CUDA " +
                     release_of(CUDART_VERSION / 1000 * 1000) + " or later, and found " +
                     (version == 0 ? "none" : "one for " + release_of(version)) + ")"};
  }
  Devices devices;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "describe a device");
    devices.all.push_back({.name = properties.name,
                           .major = properties.major,
                           .minor = properties.minor,
                           .multiprocessors = properties.multiProcessorCount,
                           .memory_bytes = properties.totalGlobalMem});
  }
  return devices;
}

const Devices& devices() {
  static const Devices found = read_devices();
  return found;
}

/// The allowance belongs to the kernel and the device, not to a launch. So it only grows: another thread may be about
/// to launch the same kernel with more.
void allow_shared_memory(const void* kernel, std::size_t bytes) {
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, std::size_t> allowances;
  int device = 0;
  check(cudaGetDevice(&device), "find the current device");
  const std::lock_guard lock(mutex);
  std::size_t& allowance = allowances[{device, kernel}];
  const std::size_t most = std::max(allowance, bytes);
  // Set at every launch, since a reset of the device forgets it.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(most)),
        "reserve shared memory");
  allowance = most;
}

}  // namespace

int device_count() { return static_cast<int>(devices().all.size()); }
const std::string& driver_error() { return devices().error; }

const DeviceProperties& device_properties(int index) {
  if (index < 0 || index >= device_count()) {
    throw ValueError("there is no CUDA device " + std::to_string(index) + ": this process sees " +
                     std::to_string(device_count()));
  }
  return devices().all[index];
}

// cudaSetDevice would replace a context of the caller's own, and going back would create one on a new thread's GPU 0.
DeviceGuard::DeviceGuard(int device) {
  CUdevice current = 0;
  if (driver().device_of_context(&current) == CUDA_SUCCESS) {
    if (current == device) return;
  } else if (cudaGetDevice(&current) == cudaSuccess && current == device) {
    // As any launch would. Until a thread has a context its calls to CUDA are slow, PyTorch's among them.
    check(cudaSetDevice(device), "select the device");
    return;
  }
  CUcontext primary = nullptr;
  check(driver().retain(&primary, device), "find the device's context");
  const CUresult status = driver().push(primary);
  if (status != CUDA_SUCCESS) driver().release(device);
  check(status, "select the device");
  pushed_ = device;
}

DeviceGuard::~DeviceGuard() {
  if (pushed_ < 0) return;
  CUcontext popped = nullptr;
  driver().pop(&popped);
  driver().release(pushed_);
}

bool has_hopper_features(const void* kernel) {
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, bool> known;
  int device = 0;
  check(cudaGetDevice(&device), "find the current device");
  const std::lock_guard lock(mutex);
  if (const auto found = known.find({device, kernel}); found != known.end()) return found->second;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "ask what a kernel was compiled for");
  return known[{device, kernel}] = attributes.ptxVersion >= 90;
}

void launch_kernel(const void* kernel, const Grid& grid, const void* arguments, void* stream) {
  if (grid.blocks == 0) return;
  if (grid.blocks > std::numeric_limits<int>::max()) {
    throw RuntimeError("a kernel needs " + std::to_string(grid.blocks) + " blocks, more than CUDA can launch");
  }
  if (grid.shared_bytes > kDefaultSharedBytes) allow_shared_memory(kernel, grid.shared_bytes);
  void* pointer = const_cast<void*>(arguments);
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (grid.overlaps && has_hopper_features(kernel)) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(grid.blocks)),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = static_cast<cudaStream_t>(stream),
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  check(cudaLaunchKernelExC(&config, kernel, &pointer), "launch a kernel");
}

void fill_zero(void* destination, std::size_t bytes, void* stream) {
  if (bytes != 0) check(cudaMemsetAsync(destination, 0, bytes, static_cast<cudaStream_t>(stream)), "clear memory");
}

void set_constant(void* destination, const int& source, void* stream) {
  check(cudaMemcpyAsync(destination, &source, sizeof source, cudaMemcpyHostToDevice, static_cast<cudaStream_t>(stream)),
        "set a constant");
}

void* mapped_for_kernels(void* memory, std::size_t bytes) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, memory), "look up host memory");
  if (attributes.type == cudaMemoryTypeUnregistered) {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // A graph may be in capture.
    cudaThreadExchangeStreamCaptureMode(&mode);
    const cudaError_t status = cudaHostRegister(memory, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped);
    cudaThreadExchangeStreamCaptureMode(&mode);
    check(status, "map host memory");
    check(cudaPointerGetAttributes(&attributes, memory), "look up host memory");
  }
  return attributes.devicePointer;
}

TensorMap make_tensor_map(const TiledTensor& tensor) {
  const std::array<cuuint32_t, 4> box = {64, tensor.tile_rows, 1, 1};
  constexpr std::array<cuuint32_t, 4> kSteps = {1, 1, 1, 1};
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
  const auto type =
      tensor.dtype == DType::bfloat16 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
  CUtensorMap encoded{};
  check(driver().encode(&encoded, type, 4, tensor.data, tensor.shape, tensor.stride_bytes, box.data(), kSteps.data(),
                        CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe a tensor to TMA");
  return std::bit_cast<TensorMap>(encoded);
}

}  // namespace deltarelay::cuda
