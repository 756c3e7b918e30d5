// The convolution through the slots of a pool, for any width and strides: a thread for each channel of each sequence.
#pragma once

#include "cuda/convolution/elements.cuh"

namespace deltarelay::cuda::convolution {

/// [W][kThreads] floats: the states that the threads start from. A thread may overwrite its own in the pool.
struct UpdateMemory {
  float windows[kMaxConvolutionWidth][kThreads];
};

inline std::size_t update_memory_bytes(int width) { return sizeof(UpdateMemory) / kMaxConvolutionWidth * width; }

/// One channel of one sequence.
class SlotChannel {
 public:
  DELTARELAY_DEVICE SlotChannel(const ConvolutionUpdateParams& params, const Sequence& sequence, int64_t channel)
      : problem_(params.problem), pool_(params.pool), sequence_(sequence), channel_(channel) {
    constexpr int kInFlight = 4;
    for (int first = 0; first < problem_.width; first += kInFlight) {
      uint32_t bits[kInFlight] = {};
      DELTARELAY_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (sequence.first_slot == kNoSlot || first + i >= problem_.width) continue;
        bits[i] = load_bits(pool_.data, pool_.dtype, in_pool(sequence.first_slot, first + i));
      }
      DELTARELAY_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i < problem_.width) window(first + i) = widen_bits(bits[i], pool_.dtype);
      }
    }
  }

  [[nodiscard]] DELTARELAY_DEVICE float load(const TensorView& tensor, int64_t token) const {
    return load_float(tensor.data, tensor.dtype, sequence_.offset(tensor, token) + channel_);
  }

  [[nodiscard]] DELTARELAY_DEVICE float preactivation(int64_t token) const {
    float sum = bias_at(problem_, channel_);
    for (int tap = 0; tap < problem_.width; ++tap) {
      sum += weight_at(problem_, channel_, tap) * input(token + tap + 1 - problem_.width);
    }
    return sum;
  }

  /// The state after `tokens` tokens.
  DELTARELAY_DEVICE void store_state(int64_t slot, int64_t tokens) const {
    if (slot == kNoSlot) return;
    for (int column = 0; column < problem_.width; ++column) {
      store_float(pool_.data, pool_.dtype, in_pool(slot, column), input(tokens - problem_.width + column));
    }
  }

 private:
  [[nodiscard]] static DELTARELAY_DEVICE float& window(int64_t column) {
    return shared_memory<UpdateMemory>().windows[column][thread_index()];
  }

  [[nodiscard]] DELTARELAY_DEVICE float input(int64_t token) const {
    return token < 0 ? window(token + problem_.width) : load(problem_.x, token);
  }

  [[nodiscard]] DELTARELAY_DEVICE int64_t in_pool(int64_t slot, int column) const {
    return slot * pool_.strides[0] + channel_ * pool_.strides[1] + column * pool_.strides[2];
  }

  const ConvolutionProblem& problem_;
  const TensorView& pool_;
  const Sequence& sequence_;
  int64_t channel_;
};

DELTARELAY_DEVICE void update_channel(const ConvolutionUpdateParams& params, const Sequence& sequence, int64_t index) {
  const Sequences& sequences = params.sequences;
  const SlotChannel channel(params, sequence, index);
  for (int64_t token = 0; token < params.outputs_of(sequence); ++token) {
    float y = 0;
    if (!sequence.padding) {
      y = channel.preactivation(token);
      if (params.problem.silu) y *= logistic(y);
      if (given(params.residual)) y += channel.load(params.residual, token);
    }
    store_float(params.output.data, params.output.dtype, sequence.offset(params.output, token) + index, y);
  }
  for (int64_t stop = 0, stops = sequences.stops(sequence); stop < stops; ++stop) {
    channel.store_state(sequences.stop_slot(sequence, stop), (stop + 1) * sequences.stop_every);
  }
  channel.store_state(sequence.last_slot, sequence.length);
}

}  // namespace deltarelay::cuda::convolution
