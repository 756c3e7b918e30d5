#include "cpu/tensor_kernels.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "cpu/tables.h"
#include "cpu/threads.h"

namespace deltarelay::cpu {
namespace tensor {
DELTARELAY_DECLARE_TABLES(AffineKernels);
}

namespace {

/// Less than this is not worth another thread.
constexpr std::int64_t kBytesPerTask = std::int64_t{1} << 18;

template <std::size_t Bytes>
void copy_strided(std::byte* to, std::int64_t to_step, const std::byte* from, std::int64_t from_step,
                  std::int64_t count) {
  for (std::int64_t index = 0; index < count; ++index)
    std::memcpy(to + index * to_step, from + index * from_step, Bytes);
}

/// Steps count bytes. A null `from` stands for zeros.
void copy_run(std::byte* to, std::int64_t to_step, const std::byte* from, std::int64_t from_step, std::int64_t count,
              int size) {
  static constexpr std::byte kZeros[8] = {};
  if (from == nullptr) {
    if (to_step != size) return copy_run(to, to_step, kZeros, 0, count, size);
    std::memset(to, 0, count * size);
  } else if (to_step == size && from_step == size) {
    std::memcpy(to, from, count * size);
  } else if (size == 1) {
    copy_strided<1>(to, to_step, from, from_step, count);
  } else if (size == 2) {
    copy_strided<2>(to, to_step, from, from_step, count);
  } else if (size == 4) {
    copy_strided<4>(to, to_step, from, from_step, count);
  } else {
    copy_strided<8>(to, to_step, from, from_step, count);
  }
}

/// Copies `source`, or zeros where its data is null, in runs along the last dimensions that both views step evenly.
void fill(const TensorView& destination, const TensorView& source, int threads) {
  const std::int64_t elements = destination.elements();
  if (elements == 0) return;
  const int size = element_bytes(destination.dtype);
  std::int64_t run = 1;
  std::int64_t to_stride = 1;
  std::int64_t from_stride = 1;
  int outer_dims = destination.dims;
  for (; outer_dims > 0; --outer_dims) {
    const int dim = outer_dims - 1;
    if (destination.shape[dim] == 1) continue;
    if (run == 1) {
      to_stride = destination.strides[dim];
      from_stride = source.strides[dim];
    }
    if (destination.strides[dim] != run * to_stride || source.strides[dim] != run * from_stride) break;
    run *= destination.shape[dim];
  }

  const std::int64_t per_task = kBytesPerTask / size;
  parallel_for((elements + per_task - 1) / per_task, thread_count(threads), [&](std::int64_t task, int /*thread*/) {
    const std::int64_t end = std::min(elements, (task + 1) * per_task);
    for (std::int64_t element = task * per_task; element < end;) {
      std::int64_t to = element % run * to_stride;
      std::int64_t from = element % run * from_stride;
      std::int64_t rest = element / run;
      for (int dim = outer_dims - 1; dim >= 0; rest /= destination.shape[dim--]) {
        to += rest % destination.shape[dim] * destination.strides[dim];
        from += rest % destination.shape[dim] * source.strides[dim];
      }
      const std::int64_t count = std::min(run - element % run, end - element);
      const std::byte* origin = source.data == nullptr ? nullptr : static_cast<std::byte*>(source.data) + from * size;
      copy_run(static_cast<std::byte*>(destination.data) + to * size, to_stride * size, origin, from_stride * size,
               count, size);
      element += count;
    }
  });
}

}  // namespace

void CpuTensorKernels::affine(const AffineParams& params, const Execution& execution) const {
  if (params.result.elements() == 0) return;
  const std::int64_t heads = params.result.shape[1];
  parallel_for(params.result.shape[0] * heads, thread_count(execution.threads),
               [&](std::int64_t index, int /*thread*/) { target_.affine(params, index / heads, index % heads); });
}

void CpuTensorKernels::copy(const TensorView& destination, const TensorView& source, const Execution& execution) const {
  fill(destination, source, execution.threads);
}

void CpuTensorKernels::zero(const TensorView& destination, const Execution& execution) const {
  TensorView zeros = destination;
  zeros.data = nullptr;
  fill(destination, zeros, execution.threads);
}

void CpuTensorKernels::upload(const TensorView& destination, const void* source, const Execution& /*execution*/) const {
  const std::int64_t bytes = destination.elements() * element_bytes(destination.dtype);
  if (bytes > 0) std::memcpy(destination.data, source, bytes);
}

void CpuTensorKernels::run(const CompareParams& params, const Execution& /*execution*/) const {
  const auto* values = static_cast<const std::int64_t*>(params.values.data);
  auto& differ = *static_cast<std::int64_t*>(params.differ.data);
  differ = 0;
  for (int term = 0; params.terms[term] != nullptr; ++term) {
    for (std::int64_t rank = 1; rank < params.values.shape[0]; ++rank) {
      if (!terms_differ(values[rank * params.values.shape[1] + term], values[term])) continue;
      differ = 1;
      return report(*params.finding, params.op, params.terms[term], rank);
    }
  }
}

void CpuTensorKernels::run(const SpoilParams& params, const Execution& execution) const {
  if (*static_cast<const std::int64_t*>(params.differ.data) == 0) return;
  std::int64_t ones = -1;
  for (const TensorView& result : params.results) {
    if (result.present()) fill(result, {.data = &ones}, execution.threads);
  }
}

const TensorKernels& tensor_kernels(InstructionSet instruction_set) {
  return kernels_for<CpuTensorKernels, tensor::kTables>(instruction_set);
}

}  // namespace deltarelay::cpu
