// The recurrence one token at a time. A block keeps a strip of value columns of one head's state in registers, so that
// the state is read once and written once.
//
// With S the decayed state, u = beta (v - S^T k) and o = S^T q + (q . k) u, so one reduction serves both.
#pragma once

#include "cuda/delta_rule/activations.cuh"
#include "interface/decode_kernels.h"

namespace deltarelay::cuda::decode {

inline constexpr int kThreads = 128;
inline constexpr int kWarps = kThreads / kWarp;
// A thread holds squares of 4 keys by 4 values, which move as 16-byte vectors in either layout.
inline constexpr int kSide = 4;
inline constexpr int kSquares = 4;

/// The dimension along which the states are aligned vectors.
enum class Vectors : std::uint8_t { none, keys, values };

/// `kMostKeys` is a multiple of the threads.
template <int kMostKeys, Vectors kAlong>
struct Tiling {
  static constexpr int kKeys = kMostKeys;
  static constexpr Vectors kVectors = kAlong;
  static constexpr int kKeyGroups = kKeys / (kSquares * kSide);
  static constexpr int kValueGroups = kThreads / kKeyGroups;
  static constexpr int kValues = kValueGroups * kSide;  ///< Of a strip.
};

/// There is a block for each strip of each head of each sequence.
struct SlotArguments {
  Sequences sequences;
  StateTensor source;
  StateTensor destination;
  TokenTensor output;
  int heads = 0;
  int strips = 0;
};

struct StepArguments {
  Problem problem;
  SlotArguments slots;
};

template <class T>
struct StepMemory {
  alignas(16) float q[T::kKeys];
  alignas(16) float k[T::kKeys];
  alignas(16) float shrinkage[T::kKeys];  ///< The decay less 1: near 1 it would round, and the error add up.
  /// Each key group's share of S^T k and S^T q. The padding avoids bank conflicts.
  alignas(16) float reads[2][T::kKeyGroups][T::kValues + kSide];
  alignas(16) float update[T::kValues];
  float dots[3][kWarps];  ///< Each warp's share of q . q, k . k and q . k.
};

struct alignas(16) Four {
  float at[kSide];
};

DELTARELAY_DEVICE Four load_four(const float* source) {
  const float4 x = *reinterpret_cast<const float4*>(source);
  return {{x.x, x.y, x.z, x.w}};
}

DELTARELAY_DEVICE void store_four(float* destination, float a, float b, float c, float d) {
  *reinterpret_cast<float4*>(destination) = float4{a, b, c, d};
}

/// A thread's squares of the state. Neighbouring threads lie side by side in memory.
template <class T>
class StateTile {
 public:
  DELTARELAY_DEVICE StateTile(int head, int strip) : head_(head), strip_(strip) {}

  /// Zeros stay where there is no slot.
  DELTARELAY_DEVICE void load(const StateTensor& states, int64_t slot) {
    visit(
        states, slot,
        [](const float* address, float& a, float& b, float& c, float& d) {
          const float4 x = *reinterpret_cast<const float4*>(address);
          a = x.x, b = x.y, c = x.z, d = x.w;
        },
        [](const float* address, float& x) { x = *address; });
  }

  DELTARELAY_DEVICE void store(const StateTensor& states, int64_t slot) {
    visit(
        states, slot, [](float* address, float a, float b, float c, float d) { store_four(address, a, b, c, d); },
        [](float* address, float x) { *address = x; });
  }

  /// S = diag(exp g) S, and this thread's share of S^T k and S^T q.
  DELTARELAY_DEVICE void decay_and_read(StepMemory<T>& memory) {
    float by_key[kSide] = {};
    float by_query[kSide] = {};
    DELTARELAY_UNROLL
    for (int square = 0; square < kSquares; ++square) {
      const Four shrinkage = load_four(memory.shrinkage + key(square));
      const Four k = load_four(memory.k + key(square));
      const Four q = load_four(memory.q + key(square));
      DELTARELAY_UNROLL
      for (int e = 0; e < kSide * kSide; ++e) {
        float& x = at_[square][e / kSide][e % kSide];
        x = fmaf(x, shrinkage.at[e / kSide], x);
        by_key[e % kSide] = fmaf(x, k.at[e / kSide], by_key[e % kSide]);
        by_query[e % kSide] = fmaf(x, q.at[e / kSide], by_query[e % kSide]);
      }
    }
    store_four(&memory.reads[0][key_group()][column()], by_key[0], by_key[1], by_key[2], by_key[3]);
    store_four(&memory.reads[1][key_group()][column()], by_query[0], by_query[1], by_query[2], by_query[3]);
  }

  /// S += k u^T
  DELTARELAY_DEVICE void write(const StepMemory<T>& memory) {
    const Four update = load_four(memory.update + column());
    DELTARELAY_UNROLL
    for (int square = 0; square < kSquares; ++square) {
      const Four k = load_four(memory.k + key(square));
      DELTARELAY_UNROLL
      for (int e = 0; e < kSide * kSide; ++e) {
        float& x = at_[square][e / kSide][e % kSide];
        x = fmaf(k.at[e / kSide], update.at[e % kSide], x);
      }
    }
  }

 private:
  static constexpr bool kKeysInner = T::kVectors == Vectors::keys;

  static DELTARELAY_DEVICE int key_group() {
    return kKeysInner ? thread_index() % T::kKeyGroups : thread_index() / T::kValueGroups;
  }
  static DELTARELAY_DEVICE int key(int square) { return (square * T::kKeyGroups + key_group()) * kSide; }
  /// Within the strip.
  static DELTARELAY_DEVICE int column() {
    return kSide * (kKeysInner ? thread_index() / T::kKeyGroups : thread_index() % T::kValueGroups);
  }

  /// Calls `vector` or `scalar` with each address in the slot and the registers that belong there.
  template <class Vector, class Scalar>
  DELTARELAY_DEVICE void visit(const StateTensor& states, int64_t slot, Vector vector, Scalar scalar) {
    if (states.data == nullptr || slot == kNoSlot) return;
    const int64_t key_stride = kKeysInner ? 1 : states.row_stride;
    const int64_t value_stride = T::kVectors == Vectors::values ? 1 : states.column_stride;
    const int first_key = key(0);
    const int first_value = strip_ * T::kValues + column();
    const int values = states.columns - first_value;
    float* const corner = states.data + slot * states.index_stride + head_ * states.head_stride +
                          first_key * key_stride + first_value * value_stride;
    DELTARELAY_UNROLL
    for (int line = 0; line < kSquares * kSide; ++line) {
      const int skipped = line / kSide * T::kKeyGroups * kSide;
      const int keys = states.rows - first_key - skipped;
      const int i = line % kSide;
      float* const origin = corner + skipped * key_stride;
      auto& x = at_[line / kSide];
      if constexpr (kKeysInner) {
        if (keys > 0 && i < values) vector(origin + i * value_stride, x[0][i], x[1][i], x[2][i], x[3][i]);
      } else if constexpr (T::kVectors == Vectors::values) {
        if (i < keys && values > 0) vector(origin + i * key_stride, x[i][0], x[i][1], x[i][2], x[i][3]);
      } else {
        DELTARELAY_UNROLL
        for (int j = 0; j < kSide; ++j) {
          if (i < keys && j < values) scalar(origin + i * key_stride + j * value_stride, x[i][j]);
        }
      }
    }
  }

  int head_;
  int strip_;
  float at_[kSquares][kSide][kSide] = {};  // [square][key][value]
};

/// What one block works on.
template <class T>
struct Place {
  Sequence sequence;
  int head;
  int strip;

  DELTARELAY_DEVICE explicit Place(const SlotArguments& arguments) {
    const unsigned chain = blockIdx.x / static_cast<unsigned>(arguments.strips);
    const unsigned index = chain / static_cast<unsigned>(arguments.heads);
    sequence = arguments.sequences[index];
    head = static_cast<int>(chain - index * arguments.heads);
    strip = static_cast<int>(blockIdx.x - chain * arguments.strips);
  }

  /// The column whose value and output this thread takes.
  [[nodiscard]] DELTARELAY_DEVICE int value() const { return strip * T::kValues + thread_index() % T::kValues; }

  [[nodiscard]] DELTARELAY_DEVICE int64_t offset(const TokenTensor& tensor, int token, int of_head, int channel) const {
    // Hidden from the optimiser, which would keep every tensor's address in registers across the tokens.
    return opaque(static_cast<int>(sequence.row)) * tensor.batch_stride +
           (static_cast<int>(sequence.begin) + token) * tensor.token_stride + opaque(of_head) * tensor.head_stride +
           channel * tensor.channel_stride;
  }

  DELTARELAY_DEVICE void write_output(const TokenTensor& output, int token, float o) const {
    if (value() < output.width) store_float(output.data, output.dtype, offset(output, token, head, value()), o);
  }

  DELTARELAY_DEVICE void zero_outputs(const TokenTensor& output) const {
    for (int token = thread_index() / T::kValues; token < sequence.length; token += kThreads / T::kValues) {
      write_output(output, token, 0);
    }
  }
};

/// A thread's share of a token as it was loaded. Nothing is widened here, so all the loads are in flight together.
template <class T>
struct TokenBits {
  static constexpr int kCount = T::kKeys / kThreads;
  uint32_t q[kCount] = {};
  uint32_t k[kCount] = {};
  uint32_t g[kCount] = {};
  uint32_t dt_bias[kCount] = {};
  uint32_t v = 0;
  uint32_t beta = 0;

  DELTARELAY_DEVICE TokenBits(const Problem& problem, const Place<T>& place, int token) {
    const auto bits = [&](const TokenTensor& tensor, int head, int channel) {
      return load_bits(tensor.data, tensor.dtype, place.offset(tensor, token, head, channel));
    };
    const HeadTensor& bias = problem.dt_bias;
    DELTARELAY_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int key = i * kThreads + thread_index();
      if (key >= problem.key_dim) continue;
      q[i] = bits(problem.q, place.head / problem.group, key);
      k[i] = bits(problem.k, place.head / problem.group, key);
      g[i] = bits(problem.g, place.head, key);  // GDN's channel stride is 0.
      if (bias.data == nullptr) continue;
      dt_bias[i] = load_bits(bias.data, bias.dtype, place.head * bias.head_stride + key * bias.channel_stride);
    }
    if (thread_index() >= T::kValues || place.value() >= problem.value_dim) return;
    v = bits(problem.v, place.head, place.value());
    beta = bits(problem.beta, place.head, 0);
  }
};

/// Leaves q, k, their dot products and the decay in shared memory.
template <class T>
DELTARELAY_DEVICE void share_keys(const Problem& problem, const Gate& gate, const TokenBits<T>& bits,
                                  StepMemory<T>& memory) {
  float dots[3] = {};
  DELTARELAY_UNROLL
  for (int i = 0; i < TokenBits<T>::kCount; ++i) {
    const int key = i * kThreads + thread_index();
    const float q = memory.q[key] = widen_bits(bits.q[i], problem.q.dtype);
    const float k = memory.k[key] = widen_bits(bits.k[i], problem.k.dtype);
    float decay[1] = {widen_bits(bits.g[i], problem.g.dtype) +
                      gate.bias(widen_bits(bits.dt_bias[i], problem.dt_bias.dtype))};
    gate.to_log2_decay(decay);
    memory.shrinkage[key] = expm1f(decay[0] * (1 / kLog2E));
    dots[0] += q * q;
    dots[1] += k * k;
    dots[2] += q * k;
  }
  DELTARELAY_UNROLL
  for (int i = 0; i < 3; ++i) {
    const float sum = lane_sum(dots[i]);
    if (lane_index() == 0) memory.dots[i][thread_index() / kWarp] = sum;
  }
}

/// With a thread for each column: leaves u in shared memory and returns o. Norms enter as factors.
template <class T>
DELTARELAY_DEVICE float solve_column(const Problem& problem, const TokenBits<T>& bits, StepMemory<T>& memory) {
  float dots[3] = {};
  float reads[2] = {};
  DELTARELAY_UNROLL
  for (int i = 0; i < 3 * kWarps; ++i) dots[i / kWarps] += memory.dots[i / kWarps][i % kWarps];
  DELTARELAY_UNROLL
  for (int i = 0; i < 2 * T::kKeyGroups; ++i) reads[i % 2] += memory.reads[i % 2][i / 2][thread_index()];
  const float key_factor = norm_factor(problem, dots[1]);
  const float beta = activate_beta(problem, widen_bits(bits.beta, problem.beta.dtype));
  const float update = key_factor * beta * (widen_bits(bits.v, problem.v.dtype) - key_factor * reads[0]);
  memory.update[thread_index()] = update;
  return problem.scale * norm_factor(problem, dots[0]) * (reads[1] + dots[2] * update);
}

template <class T>
__global__ void __launch_bounds__(kThreads, T::kKeys == kThreads ? 4 : 3)
    step_kernel(const __grid_constant__ StepArguments arguments) {
  const Problem& problem = arguments.problem;
  const SlotArguments& slots = arguments.slots;
  const Place<T> place(slots);
  const Sequence& sequence = place.sequence;
  const int length = static_cast<int>(sequence.length);
  if (sequence.padding) return place.zero_outputs(slots.output);

  auto& memory = shared_memory<StepMemory<T>>();
  StateTile<T> state(place.head, place.strip);
  state.load(slots.source, sequence.first_slot);
  if (length == 0) return state.store(slots.destination, sequence.last_slot);
  DELTARELAY_NO_UNROLL
  for (int token = 0; token < length; ++token) {
    const TokenBits<T> bits(problem, place, token);
    const Gate gate(problem, place.head);
    if (token > 0) __syncthreads();
    share_keys(problem, gate, bits, memory);
    __syncthreads();
    state.decay_and_read(memory);
    __syncthreads();
    if (thread_index() < T::kValues) place.write_output(slots.output, token, solve_column(problem, bits, memory));
    __syncthreads();
    state.write(memory);
    state.store(slots.destination, slots.sequences.slot_after(sequence, token));
  }
}

}  // namespace deltarelay::cuda::decode
