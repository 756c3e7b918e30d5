// The few calls that the back end makes to the CUDA runtime. The tests link a host version of them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "deltarelay/tensor.h"

namespace deltarelay::cuda {

/// Makes a device current for a scope. A context of that device that is current already stays so. A thread that has
/// none, and whose current device is this one, keeps the primary context.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int pushed_ = -1;  ///< The device whose primary context this has made current.
};

struct Grid {
  std::int64_t blocks = 0;
  int threads = 0;
  std::size_t shared_bytes = 0;
  /// Whether it may start while the kernel before still runs. It must then `wait_for_previous_kernel`. It does so only
  /// with `has_hopper_features`.
  bool overlaps = false;
  int cluster = 1;  ///< Blocks that run at the same time. More than 1 need `has_hopper_features`.
};

/// Whether the current device runs code for it that was compiled for sm_90 or later.
bool has_hopper_features(const void* kernel);

/// `kernel` takes one argument, the struct at `arguments`. An empty grid does nothing.
void launch_kernel(const void* kernel, const Grid& grid, const void* arguments, void* stream);

void fill_zero(void* destination, std::size_t bytes, void* stream);
/// Whole words of 4 bytes. `source` may be reused on return.
void copy_from_host(void* destination, const void* source, std::size_t bytes, void* stream);
/// Writes constant memory, which no kernel may. `source` lasts as long as the process, and never changes.
void set_constant(void* destination, const int& source, void* stream);

/// The address at which kernels reach host memory that is never freed.
void* mapped_for_kernels(void* memory, std::size_t bytes);

/// What Hopper's TMA knows of a tensor.
struct alignas(64) TensorMap {
  std::uint64_t opaque[16];
};

/// A tensor of 16-bit elements, innermost dimension first, that moves as swizzled tiles of 64 columns.
struct TiledTensor {
  void* data = nullptr;
  DType dtype = DType::bfloat16;
  std::uint64_t shape[4] = {};         ///< columns, rows, heads, batch
  std::uint64_t stride_bytes[3] = {};  ///< rows, heads, batch
  std::uint32_t tile_rows = 64;        ///< A multiple of 8, up to 256.
};

TensorMap make_tensor_map(const TiledTensor& tensor);

}  // namespace deltarelay::cuda
