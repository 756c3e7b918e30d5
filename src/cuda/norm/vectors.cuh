// The gated norm at the speed of memory, for aligned rows that fit a block's registers. A thread keeps its columns from
// row to row, and with them their weights and its share of dw.
#pragma once

#include "cuda/norm/rows.cuh"

namespace deltarelay::cuda::norm {

inline constexpr int kVectors = 2;  // Of 16 bytes, that a thread takes of each tensor's row.
inline constexpr int kMostThreads = 512;
// Threads on each multiprocessor, which bound the registers.
inline constexpr int kForwardResidents = 1024;
inline constexpr int kBackwardResidents = 512;

/// A thread's part of a row. Columns that do not exist load as zeros.
template <class E>
class Columns {
 public:
  static constexpr int kEach = Lanes<E>::kCount;
  using Packed = uint4[kVectors];
  using Floats = Lanes<E>[kVectors];

  template <class Call>
  explicit DELTARELAY_DEVICE Columns(const Arguments<Call>& arguments)
      : first_(arguments.member() * kEach),
        step_(arguments.group_size() * kEach),
        end_(static_cast<int>(arguments.columns)) {}

  /// Calls `work(vector, lane)`.
  template <class Work>
  static DELTARELAY_DEVICE void for_each(Work work) {
    DELTARELAY_UNROLL
    for (int i = 0; i < kVectors * kEach; ++i) work(i / kEach, i % kEach);
  }

  [[nodiscard]] DELTARELAY_DEVICE int start(int vector) const { return first_ + vector * step_; }
  [[nodiscard]] DELTARELAY_DEVICE bool has(int vector) const { return start(vector) < end_; }

  DELTARELAY_DEVICE void load(Packed& packed, const TensorView& tensor, int64_t offset, bool exists) const {
    DELTARELAY_UNROLL
    for (int v = 0; v < kVectors; ++v) packed[v] = exists && has(v) ? *address(tensor, offset, v) : uint4{};
  }

  DELTARELAY_DEVICE void store(const Floats& floats, const TensorView& tensor, int64_t offset, bool exists) const {
    DELTARELAY_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (exists && has(v)) *address(tensor, offset, v) = floats[v].pack();
    }
  }

  template <class Call>
  DELTARELAY_DEVICE void load_weights(Floats& weights, const Arguments<Call>& arguments) const {
    for_each([&](int v, int i) { weights[v].at[i] = arguments.weight(has(v) ? start(v) + i : 0); });
  }

  static DELTARELAY_DEVICE float at(const Packed& packed, int vector, int lane) {
    return Lanes<E>::unpack(packed[vector]).at[lane];
  }

  static DELTARELAY_DEVICE float squares(const Packed& packed) {
    float sum = 0;
    for_each([&](int v, int i) { sum += at(packed, v, i) * at(packed, v, i); });
    return sum;
  }

 private:
  [[nodiscard]] DELTARELAY_DEVICE uint4* address(const TensorView& tensor, int64_t offset, int vector) const {
    return reinterpret_cast<uint4*>(static_cast<E*>(tensor.data) + offset + start(vector));
  }

  int first_;
  int step_;
  int end_;
};

template <class E>
__global__ void __launch_bounds__(kMostThreads, kForwardResidents / kMostThreads)
    vector_forward(const __grid_constant__ ForwardArguments arguments) {
  using Own = Columns<E>;
  const GatedNormInputs& inputs = arguments.call.inputs;
  const Own own(arguments);
  typename Own::Floats weights;
  own.load_weights(weights, arguments);
  arguments.for_each_row([&](const auto& offsets, bool exists) {
    const auto [x_at, gate_at, output_at] = offsets;
    typename Own::Packed x, gate;
    own.load(x, inputs.x, x_at, exists);
    own.load(gate, inputs.gate, gate_at, exists);
    const float scale = arguments.scale(Own::squares(x));
    typename Own::Floats y;
    Own::for_each([&](int v, int i) {
      y[v].at[i] = Own::at(x, v, i) * scale * weights[v].at[i] * Gate::of(Own::at(gate, v, i), inputs).value;
    });
    own.store(y, arguments.call.output, output_at, exists);
  });
}

/// The shared memory of `vector_backward`. A block takes as much of `shares` as its groups fill.
struct ShareMemory {
  WarpResults results;
  float shares[kMostThreads * kVectors * Lanes<Bfloat16>::kCount];
};

/// Each block writes one share.
template <class E>
__global__ void __launch_bounds__(kMostThreads, kBackwardResidents / kMostThreads)
    vector_backward(const __grid_constant__ BackwardArguments arguments) {
  using Own = Columns<E>;
  const GatedNormBackward& call = arguments.call;
  const Own own(arguments);
  typename Own::Floats weights, share = {};
  own.load_weights(weights, arguments);
  arguments.for_each_row([&](const auto& offsets, bool exists) {
    const auto [x_at, gate_at, grad_output_at, grad_x_at, grad_gate_at] = offsets;
    typename Own::Packed x, gate, grad_output;
    own.load(x, call.inputs.x, x_at, exists);
    own.load(gate, call.inputs.gate, gate_at, exists);
    own.load(grad_output, call.grad_output, grad_output_at, exists);
    const float scale = arguments.scale(exists ? Own::squares(x) : 1);  // Without eps, zeros would put NaN into dw.
    typename Own::Floats grad_gate, grad;
    float products = 0;
    Own::for_each([&](int v, int i) {
      const Gate activated = Gate::of(Own::at(gate, v, i), call.inputs);
      const float normed = Own::at(x, v, i) * scale;
      const float gated = Own::at(grad_output, v, i) * activated.value;
      grad_gate[v].at[i] = Own::at(grad_output, v, i) * normed * weights[v].at[i] * activated.slope;
      share[v].at[i] += gated * normed;
      grad[v].at[i] = gated * weights[v].at[i];
      products += grad[v].at[i] * normed;
    });
    own.store(grad_gate, call.grad_gate, grad_gate_at, exists);
    const float mean = arguments.mean(products);
    Own::for_each([&](int v, int i) { grad[v].at[i] = scale * (grad[v].at[i] - Own::at(x, v, i) * scale * mean); });
    own.store(grad, call.grad_x, grad_x_at, exists);
  });
  if (arguments.shares == nullptr) return;

  const auto columns = static_cast<int>(arguments.columns);
  float* const shares = shared_memory<ShareMemory>().shares;
  Own::for_each([&](int v, int i) {
    if (own.has(v)) shares[arguments.group() * columns + own.start(v) + i] = share[v].at[i];
  });
  __syncthreads();
  DELTARELAY_NO_UNROLL
  for (int column = thread_index(); column < columns; column += static_cast<int>(blockDim.x)) {
    float sum = 0;
    for (int group = 0; group < arguments.groups(); ++group) sum += shares[group * columns + column];
    arguments.shares[block_index() * arguments.columns + column] = sum;
  }
}

}  // namespace deltarelay::cuda::norm
