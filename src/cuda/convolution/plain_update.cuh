// The update that engines make at every step: a chain of tokens through one slot whose channels are contiguous, with a
// width of 4 and one 16-bit type throughout. Inputs reach the slot as the words that they were.
#pragma once

#include "cuda/convolution/elements.cuh"
#include "cuda/device/bits.cuh"
#include "cuda/device/requests.cuh"

namespace deltarelay::cuda::convolution {

struct PlainArguments {
  Divisor blocks;  ///< For each sequence.
  int channels;
  int columns;  ///< Of the pool.
  bool rolls;
  bool silu;
  RequestTable requests;
  struct Rows {
    uint16_t* data;
    int64_t outer_stride;  ///< Between the rows of a batch, or the slots.
    int64_t inner_stride;  ///< Between tokens, or columns.
  } x, output, pool;
  const uint16_t* weight;
  const uint16_t* bias;  ///< Optional.
};

template <class E, int kChannels>
__global__ void __launch_bounds__(kThreads, kChannels == 8 ? 4 : 8)
    update_plainly(const __grid_constant__ PlainArguments arguments) {
  constexpr DType kType = kIsBfloat16<E> ? DType::bfloat16 : DType::float16;
  constexpr int kHistory = 3;
  constexpr int kBatch = 4;
  const auto &x = arguments.x, &output = arguments.output, &pool = arguments.pool;
  const int index = arguments.blocks.quotient(block_index());
  const int channel = ((block_index() - index * arguments.blocks.value()) * kThreads + thread_index()) * kChannels;
  const bool inside = channel < arguments.channels;
  Bits<kChannels*(kHistory + 1)> weight_bits;
  Bits<kChannels> bias_bits;
  if (inside) prefetch_line(arguments.weight + channel * (kHistory + 1));
  wait_for_previous_kernel();
  allow_next_kernel();
  if (inside) weight_bits.load(arguments.weight, kType, channel * (kHistory + 1));
  if (inside && arguments.bias != nullptr) bias_bits.load(arguments.bias, kType, channel);
  const Request request = arguments.requests[index];
  if (!inside) return;
  const uint16_t* source = x.data + request.offset(x.outer_stride, x.inner_stride, 0) + channel;
  uint16_t* result = output.data + request.offset(output.outer_stride, output.inner_stride, 0) + channel;
  if (request.padding) {
    DELTARELAY_NO_UNROLL
    for (int token = 0; token < request.length; ++token, result += output.inner_stride)
      Bits<kChannels>{}.store(result, kType, 0);
    return;
  }

  // A rolling window takes each input at once. Any other slot takes the last ones at the end.
  uint16_t* const slot = pool.data + times(request.last_slot, pool.outer_stride) + channel;
  const int first_column =
      arguments.rolls ? min(request.accepted - 1, arguments.columns - kHistory) : arguments.columns - kHistory;
  int column = arguments.rolls ? (request.length == 0 ? 0 : -1) : arguments.columns - kHistory - request.length;
  const auto keep = [&](const Bits<kChannels>& input) {
    if (static_cast<unsigned>(column) < static_cast<unsigned>(arguments.columns)) {
      input.store(slot, kType, times(column, pool.inner_stride));
    }
    ++column;
  };
  Bits<kChannels> inputs[kHistory + kBatch];
  const auto load_batch = [&](int left) {
    DELTARELAY_UNROLL
    for (int i = 0; i < kBatch; ++i, source += x.inner_stride) {
      if (i < left) inputs[kHistory + i].load(source, kType, 0);
    }
  };
  DELTARELAY_UNROLL
  for (int i = 0; i < kHistory; ++i) {
    if (request.first_slot >= 0) inputs[i].load(slot, kType, times(first_column + i, pool.inner_stride));
  }
  load_batch(request.length);
  if (column == 1) Bits<kChannels>{}.store(slot, kType, 0);  // W columns, no token and no history.
  DELTARELAY_UNROLL
  for (int i = 0; i < kHistory; ++i) keep(inputs[i]);

  DELTARELAY_NO_UNROLL
  for (int left = request.length; left > 0; load_batch(left -= kBatch)) {
    DELTARELAY_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (i >= left) return;
      keep(inputs[kHistory + i]);
      float weights[kChannels * (kHistory + 1)];
      float y[kChannels];
      weight_bits.widen(kType, weights);
      bias_bits.widen(kType, y);
      DELTARELAY_UNROLL
      for (int tap = 0; tap <= kHistory; ++tap) {
        float input[kChannels];
        inputs[i + tap].widen(kType, input);
        DELTARELAY_UNROLL
        for (int c = 0; c < kChannels; ++c) y[c] = fmaf(weights[c * (kHistory + 1) + tap], input[c], y[c]);
      }
      DELTARELAY_UNROLL
      for (float& z : y) z *= arguments.silu ? logistic(z) : 1;
      store_floats(result, kType, 0, y);
      result += output.inner_stride;
    }
    DELTARELAY_UNROLL
    for (int i = 0; i < kHistory; ++i) inputs[i] = inputs[kBatch + i];
  }
}

}  // namespace deltarelay::cuda::convolution
