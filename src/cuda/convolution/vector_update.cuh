// Decoding with a width of 4 at the speed of memory. A group is the channels whose states fill 16 bytes. Half a warp
// takes a strip: neighbouring threads take neighbouring groups, so every access is to whole sectors, and each takes
// several, so that enough loads are in flight.
#pragma once

#include "cuda/convolution/streaming.cuh"

namespace deltarelay::cuda::convolution {

inline constexpr int kVectorWidth = 4;
inline constexpr int kStripThreads = 16;
inline constexpr int kThreadGroups = 4;
inline constexpr int kUpdateBlocks = 5;

// These depend on the size of the pool's elements.
constexpr int group_channels(std::size_t element_bytes) {
  return 16 / (kVectorWidth * static_cast<int>(element_bytes));
}
constexpr int strip_channels(std::size_t element_bytes) {
  return kStripThreads * kThreadGroups * group_channels(element_bytes);
}

/// For each sequence. The channels are whole strips.
constexpr int64_t update_blocks(int64_t channels, std::size_t element_bytes) {
  const int64_t each = int64_t{kThreads} * kThreadGroups * group_channels(element_bytes);
  return (channels + each - 1) / each;
}

/// Consecutive elements as they lie in memory. They are widened on use, so that their load can stay in flight.
template <class E, int kCount>
struct alignas(kCount * sizeof(E) < 16 ? kCount * sizeof(E) : 16) Packed {
  using Word = std::conditional_t<kCount * sizeof(E) == 2, uint16_t, uint32_t>;
  static constexpr int kWords = kCount * sizeof(E) / sizeof(Word);
  Word words[kWords];

  static DELTARELAY_DEVICE Packed& at(E* first) { return *reinterpret_cast<Packed*>(first); }

  static DELTARELAY_DEVICE Packed of(const float (&values)[kCount]) {
    Packed packed;
    DELTARELAY_UNROLL
    for (int i = 0; i < kWords; ++i) {
      packed.words[i] =
          static_cast<Word>(kIsFloat<E> ? __float_as_uint(values[i])
                                        : pack_pair<E>(values[2 * i % kCount], values[(2 * i + 1) % kCount]));
    }
    return packed;
  }

  DELTARELAY_DEVICE float operator[](int i) const {
    return kIsFloat<E> ? __uint_as_float(words[i % kWords]) : unpack_pair<E>(words[i / 2], i % 2);
  }
};

/// A thread's groups of one sequence. The tokens have the type E. The pool has the type S, and is contiguous either in
/// its channels or, channel after channel, in its columns.
template <class E, class S, bool kChannelsInner>
class SlotGroups {
 public:
  DELTARELAY_DEVICE SlotGroups(const ConvolutionUpdateParams& params, const Sequence& sequence, int64_t channel)
      : params_(params), sequence_(sequence), channel_(channel) {}

  DELTARELAY_DEVICE void clear_outputs() const {
    DELTARELAY_NO_UNROLL
    for (int64_t token = 0; token < sequence_.length; ++token) {
      for_groups([&](int group) { row(params_.output, token, group) = {}; });
    }
  }

  DELTARELAY_DEVICE void update() {
    State states[kThreadGroups] = {};
    Row x[kThreadGroups] = {};
    if (sequence_.length > 0) load_row(params_.problem.x, 0, x);
    if (sequence_.first_slot != kNoSlot) load_states(states);
    load_parameters();
    for_values([&](int group, int channel, int column) {
      inputs_[group][channel][column] = states[group][in_state(channel, column)];
    });
    DELTARELAY_NO_UNROLL
    for (int64_t token = 0; token < sequence_.length; ++token) {
      for_channels([&](int group, int channel) { shift_in(inputs_[group][channel], x[group][channel]); });
      if (token + 1 < sequence_.length) load_row(params_.problem.x, token + 1, x);
      write_outputs(token);
      store_states(params_.sequences.slot_after(sequence_, token));
    }
    if (sequence_.length == 0) store_states(sequence_.last_slot);
  }

 private:
  static constexpr int kChannels = group_channels(sizeof(S));
  static constexpr int kGroupStep = kStripThreads * kChannels;
  using Row = Packed<E, kChannels>;
  using Column = Packed<S, kChannels>;
  using State = Packed<S, kChannels * kVectorWidth>;

  static constexpr int in_state(int channel, int column) {
    return kChannelsInner ? column * kChannels + channel : channel * kVectorWidth + column;
  }

  template <class Function>
  static DELTARELAY_DEVICE void for_groups(Function function) {
    DELTARELAY_UNROLL
    for (int group = 0; group < kThreadGroups; ++group) function(group);
  }

  template <class Function>
  static DELTARELAY_DEVICE void for_channels(Function function) {
    DELTARELAY_UNROLL
    for (int i = 0; i < kThreadGroups * kChannels; ++i) function(i / kChannels, i % kChannels);
  }

  template <class Function>
  static DELTARELAY_DEVICE void for_values(Function function) {
    for_channels([&](int group, int channel) {
      DELTARELAY_UNROLL
      for (int column = 0; column < kVectorWidth; ++column) function(group, channel, column);
    });
  }

  [[nodiscard]] DELTARELAY_DEVICE Row& row(const TensorView& tensor, int64_t token, int group) const {
    return Row::at(static_cast<E*>(tensor.data) + sequence_.offset(tensor, token) + channel_ + group * kGroupStep);
  }

  [[nodiscard]] DELTARELAY_DEVICE S* in_pool(int64_t slot, int group, int column = 0) const {
    const TensorView& pool = params_.pool;
    S* const first = static_cast<S*>(pool.data) + slot * pool.strides[0];
    if (kChannelsInner) return first + column * pool.strides[2] + channel_ + group * kGroupStep;
    return first + channel_ * kVectorWidth + group * kGroupStep * kVectorWidth;
  }

  DELTARELAY_DEVICE void load_row(const TensorView& tensor, int64_t token, Row (&rows)[kThreadGroups]) const {
    for_groups([&](int group) { rows[group] = row(tensor, token, group); });
  }

  DELTARELAY_DEVICE void load_states(State (&states)[kThreadGroups]) const {
    for_groups([&](int group) {
      if constexpr (kChannelsInner) {
        DELTARELAY_UNROLL
        for (int column = 0; column < kVectorWidth; ++column) {
          states[group].words[column] = Column::at(in_pool(sequence_.first_slot, group, column)).words[0];
        }
      } else {
        states[group] = State::at(in_pool(sequence_.first_slot, group));
      }
    });
  }

  DELTARELAY_DEVICE void store_states(int64_t slot) const {
    if (slot == kNoSlot) return;
    float values[kThreadGroups][kChannels * kVectorWidth];
    for_values([&](int group, int channel, int column) {
      values[group][in_state(channel, column)] = inputs_[group][channel][column];
    });
    for_groups([&](int group) {
      const State state = State::of(values[group]);
      if constexpr (kChannelsInner) {
        DELTARELAY_UNROLL
        for (int column = 0; column < kVectorWidth; ++column) {
          Column::at(in_pool(slot, group, column)).words[0] = state.words[column];
        }
      } else {
        *reinterpret_cast<uint4*>(in_pool(slot, group)) = {state.words[0], state.words[1], state.words[2],
                                                           state.words[3]};
      }
    });
  }

  template <class W>
  DELTARELAY_DEVICE void load_parameters_as() {
    using Taps = Packed<W, kChannels * kVectorWidth>;
    const ConvolutionProblem& problem = params_.problem;
    Taps taps[kThreadGroups];
    Packed<W, kChannels> biases[kThreadGroups] = {};
    W* const weight = static_cast<W*>(problem.weight.data) + channel_ * kVectorWidth;
    for_groups([&](int group) { taps[group] = Taps::at(weight + group * kGroupStep * kVectorWidth); });
    if (given(problem.bias)) {
      W* const bias = static_cast<W*>(problem.bias.data) + channel_;
      for_groups([&](int group) { biases[group] = Packed<W, kChannels>::at(bias + group * kGroupStep); });
    }
    for_channels([&](int group, int channel) { bias_[group][channel] = biases[group][channel]; });
    for_values([&](int group, int channel, int tap) {
      weight_[group][channel][tap] = taps[group][channel * kVectorWidth + tap];
    });
  }

  /// The weight and the bias both have the tokens' type, or are both float32.
  DELTARELAY_DEVICE void load_parameters() {
    if (kIsFloat<E> || params_.problem.weight.dtype == DType::float32) return load_parameters_as<float>();
    load_parameters_as<E>();
  }

  DELTARELAY_DEVICE void write_outputs(int64_t token) const {
    float y[kThreadGroups][kChannels];
    for_channels([&](int group, int channel) { y[group][channel] = bias_[group][channel]; });
    for_values([&](int group, int channel, int tap) {
      y[group][channel] += weight_[group][channel][tap] * inputs_[group][channel][tap];
    });
    if (params_.problem.silu) {
      for_channels([&](int group, int channel) { y[group][channel] *= logistic(y[group][channel]); });
    }
    if (given(params_.residual)) {
      Row residual[kThreadGroups] = {};
      load_row(params_.residual, token, residual);
      for_channels([&](int group, int channel) { y[group][channel] += residual[group][channel]; });
    }
    for_groups([&](int group) { row(params_.output, token, group) = Row::of(y[group]); });
  }

  const ConvolutionUpdateParams& params_;
  const Sequence& sequence_;
  int64_t channel_;  // The first of the first group.
  float weight_[kThreadGroups][kChannels][kVectorWidth] = {};
  float bias_[kThreadGroups][kChannels] = {};
  float inputs_[kThreadGroups][kChannels][kVectorWidth] = {};
};

template <class E, class S, bool kChannelsInner>
__global__ void __launch_bounds__(kThreads, kUpdateBlocks)
    update_vectors(const __grid_constant__ ConvolutionUpdateParams params) {
  const auto blocks = static_cast<uint32_t>(update_blocks(params.problem.channels, sizeof(S)));
  const auto block = static_cast<uint32_t>(block_index());
  const int64_t strip = int64_t{block % blocks} * (kThreads / kStripThreads) + thread_index() / kStripThreads;
  const int64_t channel =
      strip * strip_channels(sizeof(S)) + thread_index() % kStripThreads * group_channels(sizeof(S));
  if (channel >= params.problem.channels) return;
  const Sequence sequence = params.sequences[block / blocks];
  SlotGroups<E, S, kChannelsInner> groups(params, sequence, channel);
  if (sequence.padding) return groups.clear_outputs();
  groups.update();
}

}  // namespace deltarelay::cuda::convolution
