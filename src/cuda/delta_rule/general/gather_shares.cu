// dq and dk: the sum over a key head's value heads, taken back through the normalisation.
#include "cuda/delta_rule/activations.cuh"
#include "cuda/delta_rule/general/kernels.h"
#include "cuda/device/dispatch.cuh"

namespace deltarelay::cuda::general {
namespace {

constexpr int kThreads = 64;
constexpr int kRowLanes = 16;
constexpr int kRowsPerBlock = kThreads / kRowLanes;

/// A row's channels that one lane holds: eight from 8 l on, and eight more 128 further.
template <class E>
struct RowPart {
  static constexpr int kCount = kMaxHeadDim / kRowLanes;
  struct alignas(16) Eight {
    E x[8];
  };
  float x[kCount] = {};

  /// Calls `whole(place, i)` for eight aligned channels that start at x[i], else `single(index, i)` for each.
  template <class Whole, class Single>
  DELTARELAY_DEVICE static void visit(const TokenTensor& tensor, const Chunk& token, int head, Whole whole,
                                      Single single) {
    DELTARELAY_UNROLL
    for (int first = 0; first < kCount; first += 8) {
      const int channel = first * kRowLanes + thread_index() % kRowLanes * 8;
      const int64_t index = offset_of(tensor, token, head, 0, channel);
      if (has_vectors_of<E>(tensor) && channel + 8 <= tensor.width) {
        whole(*reinterpret_cast<Eight*>(static_cast<E*>(tensor.data) + index), first);
      } else if (channel < tensor.width) {
        DELTARELAY_UNROLL
        for (int i = 0; i < 8; ++i) {
          if (channel + i < tensor.width) single(index + i * tensor.channel_stride, first + i);
        }
      }
    }
  }

  DELTARELAY_DEVICE void add(const TokenTensor& tensor, const Chunk& token, int head) {
    const auto whole = [&](const Eight eight, int first) {
      DELTARELAY_UNROLL
      for (int i = 0; i < 8; ++i) x[first + i] += to_float(eight.x[i]);
    };
    visit(tensor, token, head, whole,
          [&](int64_t index, int i) { x[i] += to_float(load_element<E>(tensor.data, tensor.dtype, index)); });
  }

  DELTARELAY_DEVICE void store(const TokenTensor& tensor, const Chunk& token, int head) const {
    const auto whole = [&](Eight& place, int first) {
      Eight eight;
      DELTARELAY_UNROLL
      for (int i = 0; i < 8; ++i) eight.x[i] = from_float<E>(x[first + i]);
      place = eight;
    };
    visit(tensor, token, head, whole,
          [&](int64_t index, int i) { store_element(tensor.data, tensor.dtype, index, from_float<E>(x[i])); });
  }

  [[nodiscard]] DELTARELAY_DEVICE float dot(const RowPart& other) const {
    float sum = 0;
    DELTARELAY_UNROLL
    for (int i = 0; i < kCount; ++i) sum += x[i] * other.x[i];
    return lane_sum<1, kRowLanes>(sum);
  }
};

template <class E>
__global__ void __launch_bounds__(kThreads) gather_kernel(const __grid_constant__ GradientArguments arguments) {
  const Problem& problem = arguments.problem;
  const ChunkSchedule& schedule = problem.schedule;
  zero_padding(schedule, arguments.gradients);
  const bool keys = block_index() % 2 == 1;
  const int flat = block_index() / 2 * kRowsPerBlock + thread_index() / kRowLanes;
  const bool held = flat >= document_begin(schedule, 0) && flat < document_begin(schedule, schedule.documents);
  const Chunk token{.batch = flat / schedule.row_tokens, .token = flat % schedule.row_tokens};

  for (int head = 0; head < problem.k.heads; ++head) {
    RowPart<E> gradient;
    RowPart<E> input;
    if (held && problem.normalize_qk) input.add(keys ? problem.k : problem.q, token, head);
    for (int member = 0; held && member < problem.group; ++member) {
      gradient.add(keys ? arguments.key_shares : arguments.query_shares, token, head * problem.group + member);
    }
    if (problem.normalize_qk) {
      const float along = gradient.dot(input) / (input.dot(input) + kNormEpsilon);
      DELTARELAY_UNROLL
      for (int i = 0; i < RowPart<E>::kCount; ++i) gradient.x[i] -= along * input.x[i];
    }
    if (held) gradient.store(keys ? arguments.gradients.k : arguments.gradients.q, token, head);
  }
}

}  // namespace

void gather_shares(const GradientArguments& arguments, void* stream) {
  const Problem& problem = arguments.problem;
  const int64_t blocks = (problem.tokens + kRowsPerBlock - 1) / kRowsPerBlock;
  with_element_type(operand_type(problem), [&]<class E>(E) {
    launch(gather_kernel<E>, {2 * blocks, kThreads, 0}, arguments, stream);
  });
}

}  // namespace deltarelay::cuda::general
