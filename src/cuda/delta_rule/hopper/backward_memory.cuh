// The shared memory of the backward kernel. A chunk's number within the block is its turn.
#pragma once

#include "cuda/delta_rule/activations.cuh"
#include "cuda/delta_rule/hopper/preemption.cuh"

namespace deltarelay::cuda::hopper {

inline constexpr int kComputeWarps = 8;

/// The tiles and barriers of both rules.
template <class E>
struct CommonTiles {
  // Gradients leave through the tiles that q and k came in.
  TilePair<E> q[2];
  TilePair<E> k[2];
  TilePair<E> state[2];       ///< S^T, [value half][key half]
  TilePair<E> grad_state[2];  ///< dS'^T
  TilePair<E> values;         ///< V, then U
  TilePair<E> grad_output;
  TilePair<E> grad_values;
  Tile<E> inverse;  ///< N
  Tile<E> scores;   ///< P
};

struct BackwardBarriers {
  PhaseBarrier keys_loaded[2];
  PhaseBarrier keys_free[2];
  PhaseBarrier scalars_ready[2];
  PhaseBarrier gradients_ready[2];
  PhaseBarrier inputs_loaded;  ///< S, V and dO
  PhaseBarrier inputs_free;
  PhaseBarrier triangles_loaded;
  PhaseBarrier triangles_free;
  PhaseBarrier grad_values_ready;
  PhaseBarrier grad_values_free;

  DELTARELAY_DEVICE void initialize() {
    for (int slot = 0; slot < 2; ++slot) {
      keys_loaded[slot].initialize(1);
      for (PhaseBarrier* barrier : {&keys_free[slot], &scalars_ready[slot]}) barrier->initialize(arrivals_of(1));
      gradients_ready[slot].initialize(arrivals_of(kComputeWarps));
    }
    for (PhaseBarrier* barrier : {&inputs_loaded, &triangles_loaded}) barrier->initialize(1);
    grad_values_free.initialize(arrivals_of(1));
    for (PhaseBarrier* barrier : {&inputs_free, &triangles_free, &grad_values_ready}) {
      barrier->initialize(arrivals_of(kComputeWarps));
    }
    fence_shared_for_async();
  }
};

/// The warp that stores dq and dk learns of a stint's end `kNotice` turns ahead, before any other has looked that far.
struct BackwardStint : Stint {
  static constexpr int kNotice = 4;
  static constexpr int kParkingWarps = kComputeWarps + 1;

  bool last_turns[2 * kNotice];

  DELTARELAY_DEVICE bool& ends_with(unsigned turn) { return last_turns[turn % (2 * kNotice)]; }

  /// A chain may run out before the notice does. So that warp and those that park meet before any reads `successor`.
  DELTARELAY_DEVICE static void settle() { sync_barrier(5, (kParkingWarps + 1) * kWarp); }
};

struct TurnGains : Gains {
  bool of_norms = false;  ///< Whether any token's norm has a gain.

  [[nodiscard]] DELTARELAY_DEVICE bool any() const {
    return of_norms || values != 1 || gradients != 1 || products != 1;
  }
};

/// What the compute warps add up over GDN's channels, for one turn.
struct HeadSums {
  float4 tokens[2][kChunk];  ///< For each key half: q dq, k dk, and the gradient of G without Ke's part.
  /// Ke's part, rowsum(U Ke dS'), from the dS' that has two operands.
  float written[kComputeWarps][kChunk];
  float beta[kComputeWarps][kChunk];
  float state_products[kComputeWarps];
};

struct alignas(16) HeadScalars {
  TokenScales scales;
  float log2_decay[kChunk];
  float query_norm[kChunk];
  float key_norm[kChunk];
};

template <class Element>
struct HeadDecayMemory : CommonTiles<Element> {
  using E = Element;
  static constexpr bool kPerChannel = false;

  Tile<E> grad_query_key;
  Tile<E> grad_key_key;
  HeadScalars scalars[2];
  HeadSums sums[2];
  alignas(16) float diagonal[kChunk];
  PieceStep steps[2];
  int head;
  int pane;
  int range_index;
  BackwardStint stint;
  BackwardBarriers barriers;
  TurnGains gains[2];

  DELTARELAY_DEVICE TilePair<E>& queries(unsigned turn) { return this->q[turn % 2]; }
  DELTARELAY_DEVICE TilePair<E>& keys(unsigned turn) { return this->k[turn % 2]; }
  DELTARELAY_DEVICE TilePair<E>& exit_keys(unsigned turn) { return keys(turn); }
  DELTARELAY_DEVICE TokenScales& scales(unsigned turn) { return scalars[turn % 2].scales; }
};

/// The same over KDA's channels: [warp][token].
struct ChannelSums {
  float of[3][kComputeWarps][kChunk];  ///< q dq, k dk, d(beta)
  float4 spare[2 * kComputeWarps * kWarp];
};

/// KDA fills shared memory, so some tiles serve twice in a turn.
template <class Element>
struct ChannelDecayMemory : CommonTiles<Element> {
  using E = Element;
  static constexpr bool kPerChannel = true;

  TilePair<E> decayed_queries;
  union {
    TilePair<E> decayed_keys;
    ChannelSums sums;
  };
  /// At the end of a turn, `beta` takes its gradient, and `query` and `write` what the norms take from dq and dk.
  TokenScales scalars[2];
  alignas(16) float decay[kHeadDim];
  alignas(16) float diagonal[kChunk];
  PieceStep steps[2];
  int head;
  int pane;
  int range_index;
  BackwardStint stint;
  BackwardBarriers barriers;
  TurnGains gains[2];

  DELTARELAY_DEVICE TilePair<E>& queries(unsigned /*turn*/) { return decayed_queries; }
  DELTARELAY_DEVICE TilePair<E>& keys(unsigned /*turn*/) { return decayed_keys; }
  DELTARELAY_DEVICE TilePair<E>& exit_keys(unsigned /*turn*/) { return this->grad_values; }
  DELTARELAY_DEVICE TokenScales& scales(unsigned turn) { return scalars[turn % 2]; }
};

/// What every role of a block knows.
template <class Memory>
struct BackwardContext {
  const BackwardArguments& arguments;
  const Problem& problem;
  Memory& memory;
  Role role;

  [[nodiscard]] DELTARELAY_DEVICE Pane pane() const { return Pane::at(problem, memory.pane); }
  [[nodiscard]] DELTARELAY_DEVICE int head() const { return memory.head; }
  [[nodiscard]] DELTARELAY_DEVICE int range_index() const { return memory.range_index; }
  /// Of the gradients of the gate's parameters.
  [[nodiscard]] DELTARELAY_DEVICE int share() const {
    return (range_index() << pane_bits(problem)) + pane().column / kHeadDim;
  }
};

/// A barrier among the two warpgroups that compute.
DELTARELAY_DEVICE void sync_compute() { sync_barrier(4, 2 * kWarpgroup); }

}  // namespace deltarelay::cuda::hopper
