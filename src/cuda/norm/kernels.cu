#include "cuda/norm/kernels.h"

#include <algorithm>
#include <bit>

#include "cuda/backend.h"
#include "cuda/device/dispatch.cuh"
#include "cuda/norm/elements.cuh"
#include "cuda/norm/vectors.cuh"

namespace deltarelay::cuda {
namespace norm {
namespace {

// A grid fills the device so many times. More waves even out the multiprocessors, but each block loads the weights, and
// in a backward adds a share.
constexpr int kForwardWaves = 4;
constexpr int kBackwardWaves = 2;
constexpr int kColumnsOfAThread = 4;  // In the kernels for elements, where the row is short enough.
constexpr int kSumColumns = 8;        // Of a block of `sum_shares`: one sector of each share.

struct SumArguments {
  TensorView sum;
  const float* shares;
  int64_t count;
};

struct SumMemory {
  float parts[kThreads];
};

__global__ void __launch_bounds__(kThreads) sum_shares(const __grid_constant__ SumArguments arguments) {
  const auto& [sum, shares, count] = arguments;
  const int64_t column = int64_t{block_index()} * kSumColumns + thread_index() % kSumColumns;
  const bool exists = column < sum.shape[0];
  float total = 0;
  for (int64_t share = thread_index() / kSumColumns; exists && share < count; share += kThreads / kSumColumns) {
    total += shares[share * sum.shape[0] + column];
  }
  float* const parts = shared_memory<SumMemory>().parts;
  parts[thread_index()] = total;
  __syncthreads();
  if (!exists || thread_index() >= kSumColumns) return;
  for (int part = kSumColumns; part < kThreads; part += kSumColumns) total += parts[part + thread_index()];
  store_float(sum.data, sum.dtype, column * sum.strides[0], total);
}

int64_t vectors_of(const TensorView& x) { return divide_up(column_count(x) * element_bytes(x.dtype), sizeof(uint4)); }

bool takes_vectors(std::initializer_list<const TensorView*> tensors) {
  const TensorView& x = **tensors.begin();
  const int64_t bytes = element_bytes(x.dtype);
  uint64_t bits = column_count(x) * bytes;
  for (const TensorView* tensor : tensors) {
    if (column_stride(*tensor) != 1) return false;
    bits |= reinterpret_cast<uintptr_t>(tensor->data);
    for (int dim = 0; dim + 1 < x.dims; ++dim) bits |= x.shape[dim] > 1 ? tensor->strides[dim] * bytes : 0;
  }
  return bits % sizeof(uint4) == 0 && vectors_of(x) <= kMostThreads * kVectors;
}

/// How a call's rows are dealt to threads.
struct Dealing {
  int group_size;
  int groups;  ///< Of a block.
  int64_t blocks;
  int64_t shares;

  /// `grid_threads` is for each multiprocessor.
  Dealing(const TensorView& x, bool vectors, int grid_threads) {
    const int64_t wanted = vectors ? std::min<int64_t>(divide_up(vectors_of(x), kVectors), kMostThreads)
                                   : std::clamp<int64_t>(column_count(x) / kColumnsOfAThread, kWarp, kThreads);
    group_size = static_cast<int>(std::bit_ceil(static_cast<uint64_t>(wanted)));
    groups = std::max(1, kThreads / group_size);
    blocks =
        std::min<int64_t>(divide_up(x.elements() / column_count(x), groups),
                          device_properties(x.device.index).multiprocessors * grid_threads / (groups * group_size));
    shares = vectors ? blocks : blocks * groups;
  }

  template <class Call>
  void start(void (*kernel)(Arguments<Call>), const Call& call, float* memory, std::size_t shared_bytes,
             void* stream) const {
    const int64_t columns = column_count(call.inputs.x);
    const Arguments<Call> arguments{.call = call,
                                    .rows = rows_of(call),
                                    .columns = columns,
                                    .inverse_columns = 1 / static_cast<float>(columns),
                                    .group_bits = std::countr_zero(static_cast<unsigned>(group_size)),
                                    .shares = memory};
    launch(kernel, {blocks, groups * group_size, sizeof(WarpResults) + shared_bytes}, arguments, stream);
  }
};

Dealing backward_dealing(const TensorView& x, bool vectors) {
  return {x, vectors, kBackwardWaves * kBackwardResidents};
}

class Kernels final : public NormKernels {
 public:
  [[nodiscard]] std::size_t workspace_bytes(const GatedNormForward& /*call*/) const override { return 0; }

  [[nodiscard]] std::size_t workspace_bytes(const GatedNormBackward& call) const override {
    if (!call.grad_weight.present()) return 0;
    const TensorView& x = call.inputs.x;
    return std::max(backward_dealing(x, true).shares, backward_dealing(x, false).shares) * column_count(x) *
           sizeof(float);
  }

  void run(const GatedNormForward& call, const Execution& execution) const override {
    const TensorView& x = call.inputs.x;
    const DeviceGuard guard(x.device.index);
    const bool vectors = takes_vectors({&x, &call.inputs.gate, &call.output});
    const Dealing dealing(x, vectors, kForwardWaves * kForwardResidents);
    with_element_type(x.dtype, [&](auto element) {
      dealing.start(vectors ? vector_forward<decltype(element)> : element_forward, call, nullptr, 0, execution.stream);
    });
  }

  void run(const GatedNormBackward& call, const Execution& execution) const override {
    const TensorView& x = call.inputs.x;
    const DeviceGuard guard(x.device.index);
    const bool vectors = takes_vectors({&x, &call.inputs.gate, &call.grad_output, &call.grad_x, &call.grad_gate});
    const Dealing dealing = backward_dealing(x, vectors);
    float* const shares = call.grad_weight.present() ? static_cast<float*>(execution.workspace.data) : nullptr;
    const std::size_t shared_bytes = vectors ? dealing.groups * column_count(x) * sizeof(float) : 0;
    with_element_type(x.dtype, [&](auto element) {
      dealing.start(vectors ? vector_backward<decltype(element)> : element_backward, call, shares, shared_bytes,
                    execution.stream);
    });
    if (!call.grad_weight.present()) return;
    launch(sum_shares, {divide_up(column_count(x), kSumColumns), kThreads, sizeof(SumMemory)},
           SumArguments{call.grad_weight, shares, dealing.shares}, execution.stream);
  }
};

}  // namespace
}  // namespace norm

const NormKernels& norm_kernels() {
  static const norm::Kernels kernels;
  return kernels;
}

}  // namespace deltarelay::cuda
