#include <algorithm>
#include <numeric>

#include "cuda/backend.h"
#include "cuda/delta_rule/affine.cuh"
#include "cuda/device/launch.cuh"

namespace deltarelay::cuda {
namespace {

struct AffineArguments {
  StateTensor matrix;
  StateTensor operand;
  StateTensor offset;
  StateTensor result;
  int heads;
  int strips;
};

__global__ void __launch_bounds__(kAffineThreads) affine_kernel(const __grid_constant__ AffineArguments arguments) {
  const int column = block_index() % arguments.strips * kBlock;
  const int head = block_index() / arguments.strips % arguments.heads;
  const int index = block_index() / arguments.strips / arguments.heads;
  const Matrix matrix = matrix_of(arguments.matrix, index, head);
  const Matrix operand_matrix = matrix_of(arguments.operand, index, head);
  const Block operand = load_strip(operand_matrix, column);
  Block sum = load_strip(matrix_of(arguments.offset, index, head), column);
  if (!matrix.present()) {
    sum = sum + operand;
  } else if (operand_matrix.present()) {
    sum = affine_map(matrix, operand, sum);
  }
  store_strip(matrix_of(arguments.result, index, head), column, sum);
}

constexpr int kCopyThreads = 256;

/// Units of 1 to 16 bytes, innermost dimension first. A null source is zeros.
struct CopyArguments {
  void* destination = nullptr;
  const void* source = nullptr;
  int64_t units = 1;
  int dims = 0;
  int64_t shape[TensorView::kMaxDims + 1] = {};
  int64_t destination_strides[TensorView::kMaxDims + 1] = {};
  int64_t source_strides[TensorView::kMaxDims + 1] = {};
};

/// Calls `visit(to, from)` with the offsets of this thread's share of the units.
template <class Visitor>
DELTARELAY_DEVICE void for_each_unit(const CopyArguments& arguments, Visitor visit) {
  const int64_t threads = static_cast<int64_t>(gridDim.x) * kCopyThreads;
  for (int64_t unit = static_cast<int64_t>(block_index()) * kCopyThreads + thread_index(); unit < arguments.units;
       unit += threads) {
    int64_t to = 0;
    int64_t from = 0;
    int64_t rest = unit;
    for (int dim = 0; dim < arguments.dims; ++dim) {
      const int64_t outer = dim + 1 == arguments.dims ? 0 : rest / arguments.shape[dim];
      const int64_t index = rest - outer * arguments.shape[dim];
      to += index * arguments.destination_strides[dim];
      from += index * arguments.source_strides[dim];
      rest = outer;
    }
    visit(to, from);
  }
}

template <class Unit>
__global__ void __launch_bounds__(kCopyThreads) copy_kernel(const __grid_constant__ CopyArguments arguments) {
  for_each_unit(arguments, [&](int64_t to, int64_t from) {
    static_cast<Unit*>(arguments.destination)[to] =
        arguments.source == nullptr ? Unit{} : static_cast<const Unit*>(arguments.source)[from];
  });
}

/// A lane takes a term, so one warp reads each rank's row at once.
__global__ void __launch_bounds__(kWarp) compare_kernel(const __grid_constant__ CompareParams params) {
  static_assert(kMaxTerms < kWarp);
  const auto* values = static_cast<const int64_t*>(params.values.data) + lane_index();
  const char* term = params.terms[lane_index()];
  int64_t other = 0;
  for (int64_t rank = term == nullptr ? 0 : params.values.shape[0] - 1; rank > 0; --rank) {
    other = terms_differ(values[rank * params.values.shape[1]], values[0]) ? rank : other;
  }
  const uint32_t lanes = __ballot_sync(kAllLanes, other != 0);
  if (lane_index() == 0) *static_cast<int64_t*>(params.differ.data) = lanes == 0 ? 0 : 1;
  if (other != 0 && lanes % (1U << lane_index()) == 0) report(*params.finding, params.op, term, other);
}

struct SpoilArguments {
  const int64_t* differ = nullptr;
  int count = 0;
  CopyArguments results[kMaxResults];  ///< In bytes.
};

__global__ void __launch_bounds__(kCopyThreads) spoil_kernel(const __grid_constant__ SpoilArguments arguments) {
  if (*arguments.differ == 0) return;
  DELTARELAY_NO_UNROLL
  for (int index = 0; index < arguments.count; ++index) {
    const CopyArguments& result = arguments.results[index];
    for_each_unit(result, [&](int64_t to, int64_t /*from*/) { static_cast<uint8_t*>(result.destination)[to] = 0xFF; });
  }
}

/// The copy in bytes, with dimensions in the destination's order, and joined where both sides run on.
CopyArguments describe_copy(const TensorView& destination, const TensorView& source) {
  const int64_t element = element_bytes(destination.dtype);
  CopyArguments copy{.destination = destination.data,
                     .source = source.data,
                     .dims = 1,
                     .shape = {element},
                     .destination_strides = {1},
                     .source_strides = {1}};
  std::array<int, TensorView::kMaxDims> order{};
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.begin() + destination.dims,
                   [&](int a, int b) { return destination.strides[a] < destination.strides[b]; });
  for (int i = 0; i < destination.dims; ++i) {
    const int64_t size = destination.shape[order[i]];
    const int64_t to = destination.strides[order[i]] * element;
    const int64_t from = source.present() ? source.strides[order[i]] * element : to;
    const int last = copy.dims - 1;
    if (size == 1 || (to == copy.destination_strides[last] * copy.shape[last] &&
                      from == copy.source_strides[last] * copy.shape[last])) {
      copy.shape[last] *= size;
      continue;
    }
    copy.shape[copy.dims] = size;
    copy.destination_strides[copy.dims] = to;
    copy.source_strides[copy.dims++] = from;
  }
  return copy;
}

/// Restates a copy of bytes in the widest unit that everything is a multiple of, and returns that.
int widen_units(CopyArguments& copy) {
  uint64_t bits =
      16 | reinterpret_cast<uintptr_t>(copy.destination) | reinterpret_cast<uintptr_t>(copy.source) | copy.shape[0];
  for (int dim = 1; dim < copy.dims; ++dim) bits |= copy.destination_strides[dim] | copy.source_strides[dim];
  const auto unit = static_cast<int>(bits & (~bits + 1));
  copy.shape[0] /= unit;
  copy.units = copy.shape[0];
  for (int dim = 1; dim < copy.dims; ++dim) {
    copy.destination_strides[dim] /= unit;
    copy.source_strides[dim] /= unit;
    copy.units *= copy.shape[dim];
  }
  return unit;
}

class CudaTensorKernels final : public TensorKernels {
 public:
  void affine(const AffineParams& params, const Execution& execution) const override {
    const TensorView& result = params.result;
    if (result.elements() == 0) return;
    const DeviceGuard guard(result.device.index);
    const AffineArguments arguments{.matrix = state_tensor(params.matrix),
                                    .operand = state_tensor(params.operand),
                                    .offset = state_tensor(params.offset),
                                    .result = state_tensor(result),
                                    .heads = static_cast<int>(result.shape[1]),
                                    .strips = static_cast<int>((result.shape[3] + kBlock - 1) / kBlock)};
    launch(affine_kernel,
           {result.shape[0] * arguments.heads * arguments.strips, affine_threads(arguments.result.rows),
            sizeof(AffineMemory)},
           arguments, execution.stream);
  }

  void copy(const TensorView& destination, const TensorView& source, const Execution& execution) const override {
    if (destination.elements() == 0) return;
    const DeviceGuard guard(destination.device.index);
    CopyArguments arguments = describe_copy(destination, source);
    const int unit = widen_units(arguments);
    constexpr int64_t kMaxBlocks = 1 << 16;
    launch(unit == 16  ? copy_kernel<uint4>
           : unit == 8 ? copy_kernel<uint64_t>
           : unit == 4 ? copy_kernel<uint32_t>
           : unit == 2 ? copy_kernel<uint16_t>
                       : copy_kernel<uint8_t>,
           {std::min((arguments.units + kCopyThreads - 1) / kCopyThreads, kMaxBlocks), kCopyThreads, 0}, arguments,
           execution.stream);
  }

  void zero(const TensorView& destination, const Execution& execution) const override {
    copy(destination, {}, execution);
  }

  void upload(const TensorView& destination, const void* source, const Execution& execution) const override {
    const DeviceGuard guard(destination.device.index);
    copy_from_host(destination.data, source, destination.elements() * element_bytes(destination.dtype),
                   execution.stream);
  }

  void run(const CompareParams& params, const Execution& execution) const override {
    const DeviceGuard guard(params.values.device.index);
    CompareParams arguments = params;
    const std::size_t offset = reinterpret_cast<uintptr_t>(params.finding) % kFindingsPage;
    void* page = mapped_for_kernels(reinterpret_cast<std::byte*>(params.finding) - offset, kFindingsPage);
    arguments.finding = reinterpret_cast<Finding*>(static_cast<std::byte*>(page) + offset);
    launch(compare_kernel, {1, kWarp, 0}, arguments, execution.stream);
  }

  /// It nearly always has nothing to do, so the grid is small.
  void run(const SpoilParams& params, const Execution& execution) const override {
    const DeviceGuard guard(params.differ.device.index);
    SpoilArguments arguments{.differ = static_cast<const int64_t*>(params.differ.data)};
    for (const TensorView& result : params.results) {
      if (!result.present() || result.elements() == 0) continue;
      CopyArguments& bytes = arguments.results[arguments.count++] = describe_copy(result, {});
      bytes.units = result.elements() * element_bytes(result.dtype);
    }
    launch(spoil_kernel, {device_properties(params.differ.device.index).multiprocessors, kCopyThreads, 0}, arguments,
           execution.stream);
  }
};

}  // namespace

const TensorKernels& tensor_kernels() {
  static const CudaTensorKernels kernels;
  return kernels;
}

}  // namespace deltarelay::cuda
