// The shared memory through which a scan's warps hand chunks on. A chunk's number within the block is its turn: while
// the consumers run turn n, the producer prepares n + 1, and n + 2 is on its way from memory.
#pragma once

#include <bit>

#include "cuda/delta_rule/channel_decay.cuh"
#include "cuda/delta_rule/hopper/channel_tiles.cuh"
#include "cuda/delta_rule/inversion.cuh"

namespace deltarelay::cuda::hopper {

inline constexpr int kConsumers = 2;
inline constexpr int kConsumerWarps = 4 * kConsumers;

template <class Element, bool kChannels, ScanKind kScanKind>
struct ScanConfig {
  using E = Element;
  static constexpr bool kPerChannel = kChannels;
  static constexpr bool kSummary = kScanKind != ScanKind::outputs;
  static constexpr bool kQueries = kScanKind != ScanKind::state_summary;
  static constexpr bool kLoadsTriangles = kScanKind == ScanKind::saved_gradient_summary;

  /// KDA's producer has the most to do, so the consumers invert for it where they have the registers.
  static constexpr bool kConsumersInvert = kPerChannel && !kSummary;

  /// The order of the chunks. A summary runs against the flow that it describes.
  static constexpr Flow kFlow = kQueries ? Flow::forward : Flow::backward;
  using Pieces = std::conditional_t<kSummary, SummaryPieces, AllPieces<kFlow>>;

  /// A producer's warps wait far more than they issue. Where the registers allow it, two take the chunks in turn.
  static constexpr int kProducers = kPerChannel || kSummary ? 1 : 2;
  static constexpr int kGroups = kConsumers + kProducers + 1;
  static constexpr int kThreads = kGroups * kWarpgroup;

  // The warpgroups share out the registers that they have at launch. Products cannot use the first 24.
  static constexpr int kLaunchRegisters = 65536 / kThreads / 8 * 8;
  static constexpr int kConsumerRegisters = kSummary ? 192 : kPerChannel ? 160 : 152;
  static constexpr int kMoverRegisters = kSummary && (kLoadsTriangles || !kPerChannel) ? 24 : 32;
  static constexpr int kProducerRegisters =
      (kGroups * kLaunchRegisters - kConsumers * kConsumerRegisters - kMoverRegisters) / kProducers;

  DELTARELAY_DEVICE static Pieces pieces(const ScanArguments& arguments, const Range& range) {
    if constexpr (kSummary) {
      return {arguments.summaries, range};
    } else {
      return {range};
    }
  }
};

/// How far a summary's transition has shrunk.
enum class Transition : uint8_t { large, small, half_faded, faded };

/// What a turn is about. It is written a turn before q and k are requested.
struct Ticket {
  uint16_t* saved_state;  ///< Null where the entry state is not saved.
  PieceStep step;
  int piece_step;         ///< How many turns of the piece came before.
  Transition transition;  ///< In a summary, as it was some turns ago; it comes with k. A faded one ends the piece.
};

/// A barrier for each of `kSlots` turns in flight.
template <int kSlots>
struct TurnBarrier {
  static_assert(std::has_single_bit(unsigned{kSlots}));

  PhaseBarrier slots[kSlots];

  DELTARELAY_DEVICE void initialize(int arrivals) {
    for (PhaseBarrier& slot : slots) slot.initialize(arrivals);
  }
  DELTARELAY_DEVICE PhaseBarrier& operator[](unsigned turn) { return slots[turn % kSlots]; }
  /// The `kSlots` turns before the first count as done.
  DELTARELAY_DEVICE void wait(int turn) { (*this)[turn].wait(turn >> std::countr_zero(unsigned{kSlots})); }
};

template <class E>
struct Stage {
  TilePair<E> values;  ///< Outputs leave through the same tiles.
  Tile<E> inverse;     ///< N, or in a state summary N diag(beta).
  Tile<E> scores;      ///< P
};

template <bool kPerChannel>
struct StageScalars {
  TokenScales scales;
  float decay[kPerChannel ? kHeadDim : 1];  ///< Over the chunk.
};

/// What the producer knows of each token.
template <bool kPerChannel>
struct alignas(16) TokenScalars {
  float beta[kChunk];
  float query_norm[kChunk];
  float key_norm[kChunk];
  float query_key[kPerChannel ? kChunk : 1];               ///< KDA's q . k
  alignas(16) float log2_decay[kPerChannel ? 1 : kChunk];  ///< GDN's G.
  float leaving[kPerChannel ? 1 : kChunk];                 ///< The key's norm, and GDN's decay to the end of the block.
};

template <class Config>
struct ScanMemory {
  using E = typename Config::E;
  /// GDN's q and k are loaded a turn before they are prepared. KDA's become Q+ and K+ in place, and its producer is so
  /// much slower than its consumers that they still come in time.
  static constexpr unsigned kKeySlots = Config::kPerChannel ? 2 : 3;
  static constexpr unsigned kTickets = 8;

  TilePair<E> key_tiles[6];
  Stage<E> stages[2];
  TilePair<E> states[2];  ///< Each consumer's S^T, rounded.
  union {
    Tile<E> operands[2];  ///< A summary has no registers left for them.
    struct {
      SavedToken saved_tokens[2][kChunk];
      InversionScratch second_scratch;
    } outputs;
  };
  union {
    InversionScratch scratch;
    ChannelExchange channel_exchange;
    StepExchange<E> exchanges[2];
  };
  StageScalars<Config::kPerChannel> scalars[2];
  Ticket tickets[kTickets];
  TokenScalars<Config::kPerChannel> token_slots[kKeySlots];
  alignas(16) float bias[Config::kPerChannel ? kHeadDim : 1];
  Transition transitions[4][kConsumerWarps];  ///< What each warp of a summary found after a turn.
  /// The last two links of the chain, where they come after the piece in hand; else null.
  const volatile Fade* watched[2];
  int head;
  int range_index;
  TurnBarrier<kTickets> ticket_ready;
  TurnBarrier<4> keys_loaded;
  TurnBarrier<4> keys_ready;
  TurnBarrier<2> values_loaded;
  TurnBarrier<2> prepared;
  TurnBarrier<1> diagonal_inverted;
  TurnBarrier<1> inverted;
  TurnBarrier<4> consumed;

  DELTARELAY_DEVICE TilePair<E>& queries(unsigned turn) { return key_tiles[turn % kKeySlots]; }
  DELTARELAY_DEVICE TilePair<E>& keys(unsigned turn) { return key_tiles[kKeySlots + turn % kKeySlots]; }
  DELTARELAY_DEVICE TilePair<E>& exit_keys(unsigned turn) {
    return Config::kPerChannel ? key_tiles[4 + turn % 2] : keys(turn);
  }
  DELTARELAY_DEVICE auto& tokens(unsigned turn) { return token_slots[turn % kKeySlots]; }
  DELTARELAY_DEVICE auto& ticket(unsigned turn) { return tickets[turn % kTickets]; }

  DELTARELAY_DEVICE InversionScratch& scratch_of(unsigned turn) {
    return turn % Config::kProducers == 0 && !Config::kConsumersInvert ? scratch : outputs.second_scratch;
  }

  /// Waits for the ticket, and returns whether there is such a turn.
  DELTARELAY_DEVICE bool has_turn(unsigned turn) {
    ticket_ready.wait(turn);
    return ticket(turn).step.chunk.length != 0;
  }
  /// Until a producer's warp may write its rows of the turn's N and P, and the turn's scalars.
  DELTARELAY_DEVICE void wait_for_triangles(int turn) {
    consumed.wait(turn - 2);
    if constexpr (!Config::kSummary) {
      wait_for_store_reads<2 - Config::kProducers>();
      __syncwarp();
    }
  }
  /// For q and k alone. A whole chunk has no tail to be cleared.
  DELTARELAY_DEVICE void wait_for_keys(unsigned turn) {
    (ticket(turn).step.chunk.length < kChunk ? keys_ready : keys_loaded).wait(turn);
  }

  DELTARELAY_DEVICE void initialize_barriers() {
    ticket_ready.initialize(arrivals_of(1));
    keys_loaded.initialize(1);
    keys_ready.initialize(arrivals_of(2));
    values_loaded.initialize(1 + arrivals_of(1));
    prepared.initialize(arrivals_of(4));
    diagonal_inverted.initialize(arrivals_of(4));
    inverted.initialize(arrivals_of(4));
    consumed.initialize(arrivals_of(kConsumerWarps));
    fence_shared_for_async();
  }
};

/// What every role of a block knows.
template <class Config>
struct ScanContext {
  const ScanArguments& arguments;
  const Problem& problem;
  ScanMemory<Config>& memory;
  Role role;

  [[nodiscard]] DELTARELAY_DEVICE int head() const { return memory.head; }
  [[nodiscard]] DELTARELAY_DEVICE int range_index() const { return memory.range_index; }
  [[nodiscard]] DELTARELAY_DEVICE bool saving() const { return !Config::kSummary && arguments.saved.tokens != nullptr; }
};

/// The factors of a thread's token, for the consumers and for the backward. In a state summary `write` includes
/// beta. A producer's first two warps call this, since they have the least of the triangles to do.
template <class Config>
DELTARELAY_DEVICE void publish_scales(const ScanContext<Config>& context, unsigned turn) {
  ScanMemory<Config>& memory = context.memory;
  const auto& tokens = memory.tokens(turn);
  auto& scalars = memory.scalars[turn % 2];
  const int token = thread_index() % kChunk;
  const SavedToken own = {.beta = tokens.beta[token],
                          .query_norm = Config::kQueries ? tokens.query_norm[token] : 0,
                          .key_norm = tokens.key_norm[token],
                          .log2_decay = Config::kPerChannel ? 0 : tokens.log2_decay[token]};
  set_scales<Config::kPerChannel>(scalars.scales, token, own, context.problem.scale,
                                  tokens.log2_decay[Config::kPerChannel ? 0 : kChunk - 1]);
  if (!Config::kQueries) scalars.scales.write[token] *= own.beta;
  if (!Config::kPerChannel && token == kChunk - 1) scalars.decay[0] = exp2_approx(own.log2_decay);
  if (!Config::kSummary) memory.outputs.saved_tokens[turn % 2][token] = own;
}

/// Zeroes a warp's blocks to the right of the diagonal.
template <class E>
DELTARELAY_DEVICE void clear_upper_blocks(Tile<E>& tile, int warp) {
  DELTARELAY_NO_UNROLL
  for (int b = warp + 1; b < kTileBlocks; ++b) store_block(tile, warp, b, Operand<E>{});
}

/// The second half of the inversion, which writes a warp's rows of N up to the diagonal. A state summary
/// gets N diag(beta), which spares its consumers two passes.
template <class Config>
DELTARELAY_DEVICE void write_inverse(const ScanContext<Config>& context, unsigned turn, const float* beta) {
  using E = typename Config::E;
  Tile<E>& inverse = context.memory.stages[turn % 2].inverse;
  const int warp = context.role.warp;
  merge_blocks<E>(warp, beta, context.memory.scratch_of(turn), [&](int b, const Block& block) {
    store_block(inverse, warp, b, round_to<E>(Config::kQueries ? block : block * column_values(beta + b * kBlock)));
  });
}

/// Starts to store a warp's rows of N (0) or P (1) for the backward.
template <class Config>
DELTARELAY_DEVICE void save_triangle(const ScanContext<Config>& context, const Chunk& chunk, unsigned turn, int which) {
  const auto& stage = context.memory.stages[turn % 2];
  const int row = context.role.warp * kBlock;
  uint16_t* rows = saved_triangle(context.arguments.saved, context.problem, chunk, context.head(), which) + row * kTile;
  const int bytes = min(chunk.length - row, kBlock) * kRowBytes;
  if (bytes > 0 && is_elected())
    store_bytes_async(rows, (which == 0 ? stage.inverse : stage.scores).data + row * kTile, bytes);
}

/// Stores what a producer's warp has written for the backward.
template <class Config>
DELTARELAY_DEVICE void save_rows(const ScanContext<Config>& context, const Chunk& chunk, unsigned turn) {
  if (!Config::kConsumersInvert) save_triangle(context, chunk, turn, 0);
  save_triangle(context, chunk, turn, 1);
  if (const int token = context.role.warp * kWarp; token < chunk.length && is_elected()) {
    store_bytes_async(saved_tokens(context.arguments.saved, context.problem, chunk, context.head()) + token,
                      context.memory.outputs.saved_tokens[turn % 2] + token,
                      min(chunk.length - token, kWarp) * sizeof(SavedToken));
  }
  commit_stores();
}

/// The producer's last step.
template <class Config>
DELTARELAY_DEVICE void hand_over(const ScanContext<Config>& context, unsigned turn) {
  ScanMemory<Config>& memory = context.memory;
  const Chunk chunk = memory.ticket(turn).step.chunk;
  if (const int length = chunk.length; length < kChunk) [[unlikely]] {
    memory.values_loaded.wait(turn);
    for (auto& tile : memory.stages[turn % 2].values) clear_tail(tile, length);
    if (Config::kLoadsTriangles) clear_tail(memory.stages[turn % 2].inverse, length);
    if (Config::kLoadsTriangles) clear_tail(memory.stages[turn % 2].scores, length);
  }
  fence_shared_for_async();
  arrive_as_warp(memory.prepared[turn]);
  if (context.saving()) save_rows(context, chunk, turn);
}

}  // namespace deltarelay::cuda::hopper
