// KDA's tiles Q+, K+ and Ke, and its products K+ K-^T and Q+ K-^T, where no block of 16 tokens decays steeply.
//
// A thread first takes four channels of its warp's 16 tokens, so that G needs no other lane. It decays q and k relative
// to a reference in the middle of the block's G. References are whole powers of two, so the operands then move from one
// block's reference to the one before, and at last to the chunk's start, by exact products of 16-bit pairs.
#pragma once

#include "cuda/delta_rule/hopper/transfers.cuh"

namespace deltarelay::cuda::hopper {

/// The most that a block may decay, in bits. Half of it leaves the inputs 64 bits of range, and the step between two
/// references is a normal number.
inline constexpr float kMostBlockLog2Decay = 124;

/// What the four warps tell each other.
struct ChannelExchange {
  float4 totals[kTileBlocks][kWarp];  ///< Each block's decay, as a base-2 logarithm.
  /// From each block's reference to the one before, in bfloat16: [block][32 channels][lane of a quad][octet].
  alignas(16) uint32_t steps[kTileBlocks][4][4][4];
};

/// The tiles of one chunk. `q` and `k` come as they were loaded, and leave as Q+ and K+.
template <class E>
struct ChannelTiles {
  TilePair<E>& q;
  TilePair<E>& k;
  TilePair<E>& exit_keys;
  TilePair<Bfloat16>& earlier_keys;  ///< Scratch for K-.
};

/// A channel beyond K has zeros in q and k, so any valid decay will do for it.
DELTARELAY_DEVICE int existing_channel(int channel, int key_dim) { return min(channel, key_dim - 8 + channel % 8); }

/// A thread's channels of G, counted from the start of its warp's block.
class BlockGates {
 public:
  static constexpr int kChannels = kHeadDim / kWarp;

  /// Starts the loads. Every type and row takes the same ones: with a choice, the assembler would wait for them at
  /// once.
  DELTARELAY_DEVICE void request(const TokenTensor& g, const Chunk& chunk, int head, int warp) {
    const int bytes = float_bytes(g.dtype);
    const auto stride = static_cast<uint32_t>(g.token_stride * bytes);
    const char* first = opaque(static_cast<const char*>(g.data) + offset_of(g, chunk, head) * bytes +
                               (existing_channel(kChannels * lane_index(), g.width) * bytes & ~15));
    DELTARELAY_UNROLL
    for (int token = 0; token < kBlock; ++token) {
      const float4 bits =
          *reinterpret_cast<const float4*>(row_at(first, min(warp * kBlock + token, chunk.length - 1), stride));
      x_[kChannels * token] = bits.x;
      x_[kChannels * token + 1] = bits.y;
      x_[kChannels * token + 2] = bits.z;
      x_[kChannels * token + 3] = bits.w;
    }
  }

  /// Turns what was loaded into G. Only the block's first `tokens` tokens exist. With `clamp`, differences of G are
  /// defined for any decay.
  DELTARELAY_DEVICE void accumulate(DType dtype, const Gate& gate, const float* bias, int tokens, bool clamp) {
    if (dtype == DType::bfloat16) widen<Bfloat16>();
    if (dtype == DType::float16) widen<Float16>();
    if (gate.active()) {
      DELTARELAY_UNROLL
      for (int i = 0; i < kCount; ++i) x_[i] += bias[kChannels * lane_index() + i % kChannels];
      gate.to_log2_decay(x_);
    }
    if (tokens < kBlock) {
      DELTARELAY_UNROLL
      for (int i = 0; i < kCount; ++i) x_[i] = i / kChannels < tokens ? x_[i] : 0;
    }
    const float factor = gate.active() ? 1 : kLog2E;
    DELTARELAY_UNROLL
    for (int i = 0; i < kCount; ++i) {
      x_[i] = (clamp ? clamp_log2_decay(x_[i]) : x_[i]) * factor + (i < kChannels ? 0 : x_[i - kChannels]);
    }
  }

  [[nodiscard]] DELTARELAY_DEVICE float at(int token, int channel) const { return x_[kChannels * token + channel]; }
  [[nodiscard]] DELTARELAY_DEVICE float total(int channel) const { return at(kBlock - 1, channel); }

  [[nodiscard]] DELTARELAY_DEVICE bool mild() const {
    bool all = true;
    DELTARELAY_UNROLL
    for (int channel = 0; channel < kChannels; ++channel) all &= fabsf(total(channel)) <= kMostBlockLog2Decay;
    return all;
  }

 private:
  static constexpr int kCount = kBlock * kChannels;

  /// A load brought the channels of two lanes.
  template <class G>
  DELTARELAY_DEVICE void widen() {
    DELTARELAY_UNROLL
    for (int i = 0; i < kCount; i += kChannels) {
      const uint32_t pairs[2] = {__float_as_uint(lane_index() % 2 == 0 ? x_[i] : x_[i + 2]),
                                 __float_as_uint(lane_index() % 2 == 0 ? x_[i + 1] : x_[i + 3])};
      DELTARELAY_UNROLL
      for (int channel = 0; channel < kChannels; ++channel)
        x_[i + channel] = unpack_pair<G>(pairs[channel / 2], channel % 2);
    }
  }

  float x_[kCount];
};

/// Where a warp's block stands in its chunk, for a thread's channels. All are base-2 logarithms.
struct BlockPlace {
  float start[BlockGates::kChannels];
  float reference[BlockGates::kChannels];
  float earlier_reference[BlockGates::kChannels];
  float end_of_chunk[BlockGates::kChannels];

  DELTARELAY_DEVICE BlockPlace(const ChannelExchange& exchange, int warp)
      : start{}, reference{}, earlier_reference{}, end_of_chunk{} {
    for_each_block([&](int b) {
      const float4 four = exchange.totals[b][lane_index()];
      const float totals[] = {four.x, four.y, four.z, four.w};
      DELTARELAY_UNROLL
      for (int channel = 0; channel < BlockGates::kChannels; ++channel) {
        if (b <= warp) {
          start[channel] = end_of_chunk[channel];
          earlier_reference[channel] = reference[channel];
          reference[channel] = rintf(end_of_chunk[channel] + totals[channel] / 2);
        }
        end_of_chunk[channel] += totals[channel];
      }
    });
  }

  DELTARELAY_DEVICE void publish_steps(ChannelExchange& exchange, int warp) const {
    DELTARELAY_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int pair = 2 * lane_index() + i;
      exchange.steps[warp][pair / 16][pair % 4][pair / 4 % 4] =
          pack_bfloat16(exp2_approx(reference[2 * i] - earlier_reference[2 * i]),
                        exp2_approx(reference[2 * i + 1] - earlier_reference[2 * i + 1]));
    }
  }
};

/// A thread's four channels of one of its warp's tokens.
template <class E>
DELTARELAY_DEVICE uint2& four_channels(TilePair<E>& tiles, int warp, int token) {
  const int lane = lane_index();
  const int first = lane / 16 * kTile * kTile + warp * kBlock * kTile + lane % 16 * 4;
  return *reinterpret_cast<uint2*>(reinterpret_cast<E*>(tiles) + (first ^ (token % 8 * 8)) + token * kTile);
}

/// Calls `visit(token, q, k)` with a thread's channels of each token. The loads run ahead of what `visit` stores.
template <bool kQueries, class E, class Visitor>
DELTARELAY_DEVICE void visit_tokens(const ChannelTiles<E>& tiles, int warp, Visitor visit) {
  constexpr int kBatch = 4;
  DELTARELAY_UNROLL
  for (int first = 0; first < kBlock; first += kBatch) {
    uint2 q[kBatch] = {};
    uint2 k[kBatch];
    DELTARELAY_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (kQueries) q[i] = four_channels(tiles.q, warp, first + i);
      k[i] = four_channels(tiles.k, warp, first + i);
    }
    DELTARELAY_UNROLL
    for (int i = 0; i < kBatch; ++i) visit(first + i, q[i], k[i]);
  }
}

/// Four channels of type E, each times `factor(channel)`, as the type Result.
template <class Result, class E, class Factor>
DELTARELAY_DEVICE uint2 scaled(uint2 x, Factor factor) {
  return {pack_pair<Result>(unpack_pair<E>(x.x, 0) * factor(0), unpack_pair<E>(x.x, 1) * factor(1)),
          pack_pair<Result>(unpack_pair<E>(x.y, 0) * factor(2), unpack_pair<E>(x.y, 1) * factor(3))};
}

/// Writes a warp's rows of Q+, K+ and Ke, for a kernel that needs no products.
template <class E>
DELTARELAY_DEVICE void decay_to_ends(const ChannelTiles<E>& tiles, const BlockGates& gates, const BlockPlace& place,
                                     int warp) {
  visit_tokens<true>(tiles, warp, [&](int token, uint2 q, uint2 k) {
    float entry[BlockGates::kChannels];
    DELTARELAY_UNROLL
    for (int c = 0; c < BlockGates::kChannels; ++c) entry[c] = exp2_approx(place.start[c] + gates.at(token, c));
    four_channels(tiles.q, warp, token) = scaled<E, E>(q, [&](int c) { return entry[c]; });
    four_channels(tiles.k, warp, token) = scaled<E, E>(k, [&](int c) { return entry[c]; });
    four_channels(tiles.exit_keys, warp, token) = scaled<E, E>(
        k, [&](int c) { return exp2_approx(place.end_of_chunk[c] - place.start[c] - gates.at(token, c)); });
  });
}

/// Writes a warp's rows of Ke, and in bfloat16 those of Q+, K+ and K- relative to its reference.
template <bool kQueries, class E>
DELTARELAY_DEVICE void decay_to_reference(const ChannelTiles<E>& tiles, const BlockGates& gates,
                                          const BlockPlace& place, int warp) {
  float exit[BlockGates::kChannels];
  DELTARELAY_UNROLL
  for (int c = 0; c < BlockGates::kChannels; ++c) exit[c] = exp2_approx(place.end_of_chunk[c] - place.reference[c]);
  visit_tokens<kQueries>(tiles, warp, [&](int token, uint2 q, uint2 k) {
    float later[BlockGates::kChannels];
    float earlier[BlockGates::kChannels];
    DELTARELAY_UNROLL
    for (int c = 0; c < BlockGates::kChannels; ++c) {
      const float x = gates.at(token, c) + (place.start[c] - place.reference[c]);
      later[c] = exp2_approx(x);
      earlier[c] = unpack_pair<E>(c < 2 ? k.x : k.y, c % 2) * exp2_approx(-x);
    }
    if (kQueries) four_channels(tiles.q, warp, token) = scaled<Bfloat16, E>(q, [&](int c) { return later[c]; });
    four_channels(tiles.k, warp, token) = scaled<Bfloat16, E>(k, [&](int c) { return later[c]; });
    four_channels(tiles.earlier_keys, warp, token) = {pack_bfloat16(earlier[0], earlier[1]),
                                                      pack_bfloat16(earlier[2], earlier[3])};
    four_channels(tiles.exit_keys, warp, token) = {pack_pair<E>(earlier[0] * exit[0], earlier[1] * exit[1]),
                                                   pack_pair<E>(earlier[2] * exit[2], earlier[3] * exit[3])};
  });
}

/// A warp's rows of K+ K-^T and Q+ K-^T, from the diagonal block leftwards, from what `decay_to_reference` wrote in all
/// warps. Turns its rows of `q` and `k` into Q+ and K+. It takes `kCount` blocks of channels at a time.
template <bool kQueries, int kCount, class E>
DELTARELAY_DEVICE void multiply_pairs(Strip& key_key, Strip& query_key, const ChannelTiles<E>& tiles,
                                      const ChannelExchange& exchange, int warp) {
  constexpr int kSides = kQueries ? 2 : 1;
  const auto for_each = [](auto visit) {
    DELTARELAY_UNROLL
    for (int i = 0; i < kCount * kSides; ++i) visit(i / kSides, i % kSides);
  };
  for_each_block([&](int b) { key_key[b] = query_key[b] = {}; });
  const int left = Tile<E>::template matrix_offset<false>(warp, 0);
  const int right = Tile<E>::template matrix_offset<true>(0, 0);
  const int quad_lane = lane_index() % 4;
  DELTARELAY_NO_UNROLL
  for (int first = 0; first < 2 * kTileBlocks; first += kCount) {
    const int half = first / kTileBlocks;
    const auto column = [&](int i) { return (first % kTileBlocks + i) * kBlock; };
    const auto place = [&](int i, int side) { return (side == 0 ? tiles.k : tiles.q)[half].data + (left ^ column(i)); };
    Operand<Bfloat16> rows[kCount][kSides];
    uint32_t columns[kCount][4];
    const auto load_columns = [&](int block) {
      DELTARELAY_UNROLL
      for (int i = 0; i < kCount; ++i) {
        load_matrices<false>(columns[i], tiles.earlier_keys[half].data + block * kBlock * kTile + (right ^ column(i)));
      }
    };
    load_columns(warp);
    for_each([&](int i, int side) { load_matrices<false>(rows[i][side].pair, place(i, side)); });
    DELTARELAY_UNROLL
    for (int distance = 0; distance < kTileBlocks; ++distance) {
      const int other = warp - distance;
      if (other < 0) break;
      uint4 steps[kCount / 2];
      DELTARELAY_UNROLL
      for (int i = 0; i < kCount / 2; ++i) {
        steps[i] = *reinterpret_cast<const uint4*>(exchange.steps[other][first / 2 + i][quad_lane]);
      }
      for_each([&](int i, int side) {
        multiply_add((side == 0 ? key_key : query_key)[distance], rows[i][side],
                     Operand<Bfloat16>{columns[i][0], columns[i][2], columns[i][1], columns[i][3]});
      });
      if (distance + 1 < kTileBlocks && other > 0) load_columns(other - 1);
      for_each([&](int i, int side) {
        const uint32_t octets[4] = {steps[i / 2].x, steps[i / 2].y, steps[i / 2].z, steps[i / 2].w};
        DELTARELAY_UNROLL
        for (int p = 0; p < 4; ++p)
          rows[i][side].pair[p] = multiply_bfloat16(rows[i][side].pair[p], octets[i % 2 * 2 + p / 2]);
      });
    }
    for_each([&](int i, int side) {
      if constexpr (kIsBfloat16<E>) {
        store_matrices<false>(place(i, side), rows[i][side].pair);
      } else {
        store_matrices<false>(place(i, side), round_to<E>(widen(rows[i][side])).pair);
      }
    });
  }
}

}  // namespace deltarelay::cuda::hopper
