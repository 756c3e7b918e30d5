// A block takes one part of a row, so that a few long rows fill the device and the last wave is short.
#include "cuda/logprobs/kernels.h"

#include <cmath>

#include "cuda/device/dispatch.cuh"
#include "cuda/device/group_reduce.cuh"
#include "cuda/logprobs/vector_row.cuh"

namespace deltarelay::cuda {
namespace logprobs {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocks = 4;   // On each multiprocessor, at least.
constexpr int kVectors = 4;  // That a thread loads at once, in one step.
constexpr int kStepVectors = kThreads * kVectors;
// The steps of a part.
constexpr int kForwardSteps = 8;
constexpr int kBackwardSteps = 2;

/// The sum of exp(logit - maximum) over some logits. The maximum is finite, so that it can be taken from -inf.
struct Partial {
  float maximum = std::numeric_limits<float>::lowest();
  float sum = 0;

  [[nodiscard]] DELTARELAY_DEVICE float term(float logit) const { return exp2_approx((logit - maximum) * kLog2E); }

  DELTARELAY_DEVICE void raise_to(float peak) {
    const float before = maximum;
    maximum = fmaxf(maximum, peak);
    sum *= term(before);
  }
};

template <class Call>
struct Arguments {
  Call call;
  decltype(rows_of(call)) rows;
  int parts;                    ///< Of each row.
  Partial* partials = nullptr;  ///< [rows, parts]

  [[nodiscard]] DELTARELAY_DEVICE auto offsets() const { return rows[block_index() / parts]; }

  /// Calls `work` with the thread's first vector of each step.
  template <int kSteps, class E, class Work>
  DELTARELAY_DEVICE void for_each_step(const VectorRow<E>& row, Work work) const {
    int64_t vector = int64_t{block_index() % parts} * kSteps * kStepVectors + thread_index();
    DELTARELAY_NO_UNROLL
    for (int step = 0; step < kSteps && row.reaches(vector); ++step, vector += kStepVectors) work(vector);
  }
};

using ForwardArguments = Arguments<LogprobsForward>;
using BackwardArguments = Arguments<LogprobsBackward>;

template <class E, class Work>
DELTARELAY_DEVICE void for_each_logit(const uint4 (&packed)[kVectors], Work work) {
  constexpr int kEach = Lanes<E>::kCount;
  DELTARELAY_UNROLL
  for (int i = 0; i < kVectors * kEach; ++i) work(Lanes<E>::unpack(packed[i / kEach]).at[i % kEach]);
}

template <class E>
__global__ void __launch_bounds__(kThreads, kBlocks) sum_parts(const __grid_constant__ ForwardArguments arguments) {
  const LogprobsInputs& inputs = arguments.call.inputs;
  const auto [logits_at, target_offset, logsumexp_at, output_at] = arguments.offsets();
  if (target_at(inputs, target_offset) < 0) return;
  const VectorRow<E> logits(inputs.logits, logits_at);
  Partial own;
  arguments.for_each_step<kForwardSteps>(logits, [&](int64_t first) {
    uint4 packed[kVectors];
    logits.load(packed, first, kThreads);
    float peak = kNothing;
    for_each_logit<E>(packed, [&](float logit) { peak = fmaxf(peak, logit); });
    own.raise_to(peak);
    float sum = 0;
    for_each_logit<E>(packed, [&](float logit) { sum += own.term(logit); });
    own.sum += sum;
  });
  own.raise_to(group_reduce(own.maximum, kThreads, [](float a, float b) { return fmaxf(a, b); }));
  own.sum = group_sum(own.sum, kThreads);
  if (thread_index() == 0) arguments.partials[block_index()] = own;
}

/// A thread joins the parts of a row.
__global__ void __launch_bounds__(kThreads) finish_rows(const __grid_constant__ ForwardArguments arguments) {
  const LogprobsForward& call = arguments.call;
  const TensorView& logits = call.inputs.logits;
  const int64_t row = int64_t{block_index()} * kThreads + thread_index();
  if (row >= arguments.rows.count()) return;
  const auto [logits_at, target_offset, logsumexp_at, output_at] = arguments.rows[row];
  const int64_t target = target_at(call.inputs, target_offset);
  Logsumexp logsumexp;
  float logit = 0;
  if (target >= column_count(logits)) {
    logsumexp.rest = std::numeric_limits<float>::quiet_NaN();
  } else if (target >= 0) {
    logit = load_float(logits.data, logits.dtype, logits_at + target * column_stride(logits));
    Partial all;
    for (int index = 0; index < arguments.parts; ++index) {
      const Partial part = arguments.partials[row * arguments.parts + index];
      all.raise_to(part.maximum);
      all.sum += part.sum * all.term(part.maximum);
    }
    logsumexp = {all.maximum, logf(all.sum)};
  }
  logsumexp.store(call.logsumexp, logsumexp_at);
  static_cast<float*>(call.output.data)[output_at] = logit - logsumexp.maximum - logsumexp.rest;
}

template <class E>
__global__ void __launch_bounds__(kThreads, kBlocks)
    write_gradients(const __grid_constant__ BackwardArguments arguments) {
  const LogprobsBackward& call = arguments.call;
  const auto [logits_at, target_offset, logsumexp_at, grad_output_at, grad_logits_at] = arguments.offsets();
  const int64_t target = target_at(call.inputs, target_offset);
  const Logsumexp logsumexp = Logsumexp::load(call.logsumexp, logsumexp_at);
  const float grad = static_cast<const float*>(call.grad_output.data)[grad_output_at];
  const VectorRow<E> gradients(call.grad_logits, grad_logits_at);
  VectorRow<E> logits(call.inputs.logits, logits_at);
  logits.follow(gradients);
  if (target < 0) {
    return arguments.for_each_step<kBackwardSteps>(gradients, [&](int64_t first) {
      DELTARELAY_NO_UNROLL
      for (int v = 0; v < kVectors; ++v) gradients.store(first + v * kThreads, {});
    });
  }
  arguments.for_each_step<kBackwardSteps>(gradients, [&](int64_t first) {
    uint4 packed[kVectors];
    logits.load(packed, first, kThreads);
    // Clamped, so that the comparisons take 32 bits.
    const auto ahead = static_cast<int>(min(max(target - logits.start(first), int64_t{-1}), int64_t{INT32_MAX}));
    DELTARELAY_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Lanes<E> lanes = Lanes<E>::unpack(packed[v]);
      DELTARELAY_UNROLL
      for (int i = 0; i < Lanes<E>::kCount; ++i) {
        const float probability = exp2_approx((lanes.at[i] - logsumexp.maximum) * kLog2E - logsumexp.rest * kLog2E);
        lanes.at[i] = grad * (ahead == v * kThreads * Lanes<E>::kCount + i ? 1 - probability : -probability);
      }
      gradients.store(first + v * kThreads, lanes);
    }
  });
}

/// Enough for any shift.
int parts_of(const TensorView& logits, int steps) {
  const int64_t bytes = column_count(logits) * element_bytes(logits.dtype) + sizeof(uint4) - 1;
  return static_cast<int>(divide_up(bytes, sizeof(uint4) * kStepVectors * steps));
}

class Kernels final : public LogprobsKernels {
 public:
  [[nodiscard]] std::size_t workspace_bytes(const LogprobsForward& call) const override {
    return call.output.elements() * parts_of(call.inputs.logits, kForwardSteps) * sizeof(Partial);
  }

  void run(const LogprobsForward& call, const Execution& execution) const override {
    const TensorView& logits = call.inputs.logits;
    const DeviceGuard guard(logits.device.index);
    const ForwardArguments arguments{call, rows_of(call), parts_of(logits, kForwardSteps),
                                     static_cast<Partial*>(execution.workspace.data)};
    const int64_t rows = arguments.rows.count();
    with_element_type(logits.dtype, [&](auto element) {
      launch(sum_parts<decltype(element)>, {rows * arguments.parts, kThreads, sizeof(WarpResults)}, arguments,
             execution.stream);
    });
    launch(finish_rows, {divide_up(rows, kThreads), kThreads, 0}, arguments, execution.stream);
  }

  void run(const LogprobsBackward& call, const Execution& execution) const override {
    const TensorView& logits = call.inputs.logits;
    const DeviceGuard guard(logits.device.index);
    const BackwardArguments arguments{call, rows_of(call), parts_of(logits, kBackwardSteps)};
    with_element_type(logits.dtype, [&](auto element) {
      launch(write_gradients<decltype(element)>, {arguments.rows.count() * arguments.parts, kThreads, 0}, arguments,
             execution.stream);
    });
  }
};

}  // namespace
}  // namespace logprobs

const LogprobsKernels& logprobs_kernels() {
  static const logprobs::Kernels kernels;
  return kernels;
}

}  // namespace deltarelay::cuda
