// Tables reach the device as the arguments of kernels. A launch has copied those when it returns, and a graph keeps its
// own. An asynchronous copy from pageable memory promises neither.
#include <algorithm>
#include <cstring>

#include "cuda/device/launch.cuh"
#include "cuda/device/numbers.cuh"

namespace deltarelay::cuda {
namespace {

constexpr int kUploadThreads = 256;
constexpr int kUploadWords = 1000;

struct UploadArguments {
  uint32_t* destination;
  int count;
  uint32_t words[kUploadWords];
};

__global__ void __launch_bounds__(kUploadThreads) upload_kernel(const __grid_constant__ UploadArguments arguments) {
  const int index = block_index() * kUploadThreads + thread_index();
  if (index < arguments.count) arguments.destination[index] = arguments.words[index];
}

}  // namespace

void copy_from_host(void* destination, const void* source, std::size_t bytes, void* stream) {
  const std::size_t words = bytes / sizeof(uint32_t);
  for (std::size_t first = 0; first < words; first += kUploadWords) {
    UploadArguments arguments{static_cast<uint32_t*>(destination) + first,
                              static_cast<int>(std::min<std::size_t>(words - first, kUploadWords))};
    std::memcpy(arguments.words, static_cast<const uint32_t*>(source) + first, arguments.count * sizeof(uint32_t));
    launch(upload_kernel, {(arguments.count + kUploadThreads - 1) / kUploadThreads, kUploadThreads, 0}, arguments,
           stream);
  }
}

}  // namespace deltarelay::cuda
