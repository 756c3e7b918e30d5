// The four warps that move a scan's data and see to its scalars. A warp that computes would wait at each of its fences
// for its own accesses to memory.
#pragma once

#include "cuda/hopper/scan_memory.cuh"

namespace deltarelay::cuda::hopper {

/// Each token's beta in the first warp, and GDN's G in the second.
template <class Config>
DELTARELAY_DEVICE void write_token_scalars(const ScanContext<Config>& context, int turn) {
  const Problem& problem = context.problem;
  const Chunk& chunk = context.memory.ticket(turn).step.chunk;
  auto& tokens = context.memory.tokens(turn);
  const bool of_beta = context.role.warp == 0;
  if (Config::kPerChannel && !of_beta) return;
  const TokenTensor& tensor = of_beta ? problem.beta : problem.g;
  const int token = 2 * lane_index();
  const uint32_t bits[2] = {token_bits(tensor, chunk, context.head(), token),
                            token_bits(tensor, chunk, context.head(), token + 1)};
  if (of_beta) {
    DELTARELAY_UNROLL
    for (int i = 0; i < 2; ++i) {
      tokens.beta[token + i] = token + i < chunk.length ? activate_beta(problem, widen_bits(bits[i], tensor.dtype)) : 0;
    }
  } else if constexpr (!Config::kPerChannel) {
    const Gate gate(problem, context.head());
    const float bias = gate.active() ? head_value(problem.dt_bias, context.head()) : 0;
    float x[2] = {widen_bits(bits[0], tensor.dtype) + bias, widen_bits(bits[1], tensor.dtype) + bias};
    float sums[2];
    cumulative_log2_decay(sums, x, gate, chunk.length);
    *reinterpret_cast<float2*>(tokens.log2_decay + token) = {sums[0], sums[1]};
  }
}

DELTARELAY_DEVICE void prefetch_scalars(const TokenTensor& tensor, const Chunk& chunk, int head) {
  const int bytes = float_bytes(tensor.dtype);
  const char* first = static_cast<const char*>(tensor.data) + offset_of(tensor, chunk, head) * bytes;
  DELTARELAY_UNROLL
  for (int token = 0; token < kChunk; token += kWarp) {
    prefetch_sector(first + min(token + lane_index(), chunk.length - 1) * tensor.token_stride * bytes);
  }
}

/// Of the lanes' values.
DELTARELAY_DEVICE Transition largest(Transition own) {
  const auto any = [&](Transition size) { return __ballot_sync(kAllLanes, own == size) != 0; };
  return any(Transition::large)        ? Transition::large
         : any(Transition::small)      ? Transition::small
         : any(Transition::half_faded) ? Transition::half_faded
                                       : Transition::faded;
}

/// Whether the fold will start afresh after the piece in hand. It changes no result whether a block sees that in time.
template <class Config>
DELTARELAY_DEVICE bool is_overtaken(const ScanMemory<Config>& memory) {
  if (memory.watched[0] == nullptr) return false;
  const Fade last = *memory.watched[0];
  const Fade before = memory.watched[1] == nullptr ? Fade::none : *memory.watched[1];
  return __ballot_sync(kAllLanes, starts_chain(before, last)) != 0;
}

/// Whether a summary's piece is needed so far. One whose document ends before the scan's cut is not, unless that
/// document was asked for. Any other watches the parts next to the cut, or to that document's end.
template <class Config>
DELTARELAY_DEVICE bool is_needed(const ScanContext<Config>& context, const Piece& piece) {
  const ScanArguments& arguments = context.arguments;
  const Schedule& schedule = context.problem.schedule;
  const Flow flow = arguments.summaries.flow;
  const int step = flow == Flow::forward ? 1 : -1;
  const int own = context.range_index();
  const int nearest = own / arguments.parts * arguments.parts + (flow == Flow::forward ? arguments.parts - 1 : 0);
  const Slots slots = slots_of(schedule, piece.document);
  int last = own;
  while (last != nearest && !closes_within(schedule, slots, last, flow)) last += step;
  const bool closes = closes_within(schedule, slots, last, flow);
  if (closes && arguments.parts > 1 && piece.document != arguments.summaries.only_document) return false;
  __syncwarp();
  if (const int lane = lane_index(); lane < 2) {
    const int link = lane == 1 ? last - step : last + (closes ? schedule.ranges : 0);
    context.memory.watched[lane] =
        (last - own) * step > lane ? fades_of(arguments.summaries, context.problem, link, context.head()) : nullptr;
  }
  __syncwarp();
  return !is_overtaken(context.memory);
}

/// Starts one turn. Its q and k wait in the L2 cache until their tiles are free. Returns whether the piece has faded.
template <class Config>
DELTARELAY_DEVICE bool issue_ticket(const ScanContext<Config>& context, const Piece& piece, int step, int head,
                                    int turn) {
  const ScanArguments& arguments = context.arguments;
  ScanMemory<Config>& memory = context.memory;
  const int key_head = head / context.problem.group;

  auto& ticket = memory.ticket(turn);
  const Chunk chunk = piece.chunk(step, Config::kFlow);
  if (lane_index() == 0) {
    if (Config::kPerChannel) prefetch_gates(arguments.g, context.problem.g.dtype, chunk, head);
    prefetch_pair(arguments.k, chunk, key_head);
    if (Config::kQueries) prefetch_pair(arguments.q, chunk, key_head);
  }
  // Each token's scalars have a sector to themselves, and would take longer from memory than a turn does.
  const Chunk ahead = piece.chunk(min(step + 2, piece.chunks() - 1), Config::kFlow);
  if constexpr (Config::kLoadsTriangles) {
    prefetch_sector(saved_tokens(arguments.saved, context.problem, ahead, head) +
                    min(2 * lane_index(), ahead.length - 1));
  } else {
    prefetch_scalars(context.problem.beta, ahead, head);
    if (!Config::kPerChannel) prefetch_scalars(context.problem.g, ahead, head);
  }

  constexpr int kLag = ScanMemory<Config>::kKeySlots;
  const bool overtaken = Config::kSummary && is_overtaken(memory);
  memory.consumed.wait(turn - kLag);
  Transition transition = Transition::large;
  if (Config::kSummary && step >= kLag) {
    transition = largest(memory.transitions[(turn - kLag) % 3][lane_index() % kConsumerWarps]);
  }
  if (overtaken) transition = Transition::faded;
  const bool faded = transition == Transition::faded;
  if (lane_index() == 0) {
    PhaseBarrier& loaded = memory.keys_loaded[turn];
    loaded.arrive_expecting((Config::kQueries ? 4 : 2) * kTileBytes);
    load_pair(memory.keys(turn), arguments.k, chunk, key_head, loaded);
    if (Config::kQueries) load_pair(memory.queries(turn), arguments.q, chunk, key_head, loaded);
    prefetch_pair(arguments.values, chunk, head);
    ticket.step = {piece, step, Config::kFlow};
    ticket.step.last |= faded;
    ticket.piece_step = step;
    ticket.transition = transition;
    ticket.saved_state = context.saving() && !chunk.starts_document
                             ? saved_state(arguments.saved, context.problem, chunk, head)
                             : nullptr;
  }
  arrive_as_warp(memory.ticket_ready[turn]);
  return faded;
}

template <class Config>
DELTARELAY_DEVICE void issue_tickets(const ScanContext<Config>& context) {
  const Range range(context.problem.schedule, context.range_index());
  const typename Config::Pieces pieces = Config::pieces(context.arguments, range);
  const int head = context.head();
  int turn = 0;
  for (int index = 0; index < pieces.count(); ++index) {
    const Piece piece = pieces[index];
    if (Config::kSummary && piece.present && !is_needed(context, piece)) {
      Fade* fades =
          summary_place(context.arguments.summaries, context.problem, piece, context.range_index(), head).fades;
      if (fades != nullptr && lane_index() < kConsumers) fades[lane_index()] = Fade::whole;
      continue;
    }
    for (int step = 0; step < piece.chunks(); ++step) {
      if (issue_ticket(context, piece, step, head, turn++)) break;
    }
  }
  for (const int end = turn + Config::kProducers; turn < end; ++turn) {
    context.memory.consumed.wait(turn - 3);
    if (lane_index() == 0) context.memory.ticket(turn).step.chunk.length = 0;
    arrive_as_warp(context.memory.ticket_ready[turn]);
  }
}

template <class Config>
DELTARELAY_DEVICE void store_output(const ScanContext<Config>& context, const Chunk& chunk, int turn) {
  const MappedTensor& output = context.arguments.output;
  DELTARELAY_NO_UNROLL
  for (int half = 0; half < 2; ++half) {
    store_tile(output.map, output.tensor, chunk, context.head(), half, context.memory.stages[turn % 2].values[half]);
  }
  commit_stores();
  wait_for_store_reads();
  __syncwarp();
}

/// Empties each stage when it has been consumed, and loads the values of its next turn.
template <class Config>
DELTARELAY_DEVICE void move_values(const ScanContext<Config>& context) {
  ScanMemory<Config>& memory = context.memory;
  // Turns from `end` on do not exist.
  for (int turn = 0, end = -1; end < 0 || turn < end + 2; ++turn) {
    if (turn >= 2) {
      const Chunk chunk = memory.ticket(turn - 2).step.chunk;
      memory.consumed.wait(turn - 2);
      if constexpr (!Config::kSummary) store_output(context, chunk, turn - 2);
    }
    if (end >= 0) continue;
    memory.ticket_ready.wait(turn);
    const Chunk& chunk = memory.ticket(turn).step.chunk;
    if (chunk.length == 0) {
      end = turn;
    } else if (lane_index() == 0) {
      const int triangle_bytes = Config::kLoadsTriangles ? chunk.length * kRowBytes : 0;
      memory.values_loaded[turn].arrive_expecting(2 * kTileBytes + 2 * triangle_bytes);
      for (int which = 0; Config::kLoadsTriangles && which < 2; ++which) {
        load_bytes_async(which == 0 ? &memory.stages[turn % 2].inverse : &memory.stages[turn % 2].scores,
                         saved_triangle(context.arguments.saved, context.problem, chunk, context.head(), which),
                         triangle_bytes, memory.values_loaded[turn]);
      }
      load_pair(memory.stages[turn % 2].values, context.arguments.values, chunk, context.head(),
                memory.values_loaded[turn]);
    }
    if (end < 0) arrive_as_warp(memory.values_loaded[turn]);  // Every lane has read the ticket.
  }
}

/// KDA's norms and q . k, for a warp's 32 tokens. Eight rows of k stand above the same rows of q, so that a block times
/// itself has all three on the diagonals of its quarters.
template <class Config>
DELTARELAY_DEVICE void write_norms(const ScanContext<Config>& context, int turn) {
  using E = typename Config::E;
  ScanMemory<Config>& memory = context.memory;
  auto& tokens = memory.tokens(turn);
  const auto& tiles = Config::kQueries && (lane_index() & 8) != 0 ? memory.queries(turn) : memory.keys(turn);
  DELTARELAY_NO_UNROLL
  for (int first = context.role.warp * kWarp; first < (context.role.warp + 1) * kWarp; first += 8) {
    const int offset = Tile<E>::offset(first + lane_index() % 8, lane_index() / 16 * 8);
    Block sums = {};
    DELTARELAY_NO_UNROLL
    for (int column = 0; column < kTile; column += kBlock) {
      Operand<E> rows[2];
      load_matrices<false>(rows[0].pair, tiles[0].data + (offset ^ column));
      load_matrices<false>(rows[1].pair, tiles[1].data + (offset ^ column));
      multiply_add(sums, rows[0], rows[0]);
      multiply_add(sums, rows[1], rows[1]);
    }
    if (!holds_diagonal()) continue;
    const int token = first + block_row(0);
    const RowValues squares = diagonal_of(sums);
    tokens.key_norm[token] = norm_factor(context.problem, squares[0]);
    tokens.query_norm[token] = norm_factor(context.problem, squares[1]);
    tokens.query_key[token] = token % 2 == 0 ? sums[2] : sums[3];
  }
}

/// A token's scalars as the forward saved them.
template <class Config>
DELTARELAY_DEVICE void copy_saved_token(const ScanContext<Config>& context, int turn, int token) {
  const Chunk& chunk = context.memory.ticket(turn).step.chunk;
  const SavedToken saved =
      saved_tokens(context.arguments.saved, context.problem, chunk, context.head())[min(token, chunk.length - 1)];
  auto& tokens = context.memory.tokens(turn);
  tokens.beta[token] = token < chunk.length ? saved.beta : 0;
  tokens.query_norm[token] = saved.query_norm;
  tokens.key_norm[token] = saved.key_norm;
  if (!Config::kPerChannel) tokens.log2_decay[token] = saved.log2_decay;
}

/// Two warps fill in each token's scalars, and clear the tail of q and k.
template <class Config>
DELTARELAY_DEVICE void receive_keys(const ScanContext<Config>& context) {
  ScanMemory<Config>& memory = context.memory;
  for (int turn = 0; memory.has_turn(turn); ++turn) {
    if constexpr (Config::kLoadsTriangles) {
      copy_saved_token(context, turn, thread_index() % kChunk);
    } else {
      write_token_scalars(context, turn);
    }
    memory.keys_loaded.wait(turn);
    if (const int length = memory.ticket(turn).step.chunk.length; length < kChunk) {
      DELTARELAY_NO_UNROLL
      for (int half = 0; half < 2; ++half) {
        clear_tail<kChunk>(memory.keys(turn)[half], length);
        if (Config::kQueries) clear_tail<kChunk>(memory.queries(turn)[half], length);
      }
      fence_shared_for_async();
      sync_barrier(1 + context.role.group, kChunk);
    }
    if constexpr (Config::kPerChannel && !Config::kLoadsTriangles) write_norms(context, turn);
    arrive_as_warp(memory.keys_ready[turn]);
  }
}

}  // namespace deltarelay::cuda::hopper
