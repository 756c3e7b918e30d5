// The backward of one pass on Hopper. An item holds 128 keys, with dK and dV in registers, and streams 64 queries at a
// time:
//
//   S^T = K Q^T    dP^T = V dO^T    dV += P^T dO    dK += dS^T Q    dQ += dS K
//
// dQ sums over all 128 keys, so it takes dS^T from shared memory, one step late: nobody then waits for the other half.
#include "cuda/attention/hopper/exchange.cuh"
#include "cuda/attention/score_gradients.cuh"

namespace deltarelay::cuda::attention::hopper {
namespace {

/// A strip of dK (0) or dV (1).
struct KeyShare {
  int which;
  int strip;
};

struct Step {
  int block;
  int parity;  ///< Of its place for the sender.
};

/// What both kernels share.
template <class Config, class Sizes>
struct OnePass : Sizes {
  using E = typename Sizes::E;
  static constexpr Side kSide = Side::keys;
  static constexpr int kColumns = kConstantRows;
  static constexpr bool kOwnsSecond = true;
  static constexpr bool kGivesAll = true;

  /// What a computing warp knows of its item.
  struct Item {
    Worker<Config>& worker;
    Outbox<Config> outbox{worker};
    Gains gains = Gains::of<E>(worker.pass.peaks, worker.pass.heads, worker.ticket().tile, worker.head(), 1);
    Interval blocks = worker.blocks();
    Interval open = worker.open();
  };

  /// Calls `visit(step, follows)` as `walk` does, where the type of `follows` says whether a step came before. Returns
  /// the last step's parity.
  template <class Visitor>
  DELTARELAY_DEVICE static int for_each_item_step(const Item& item, Visitor visit) {
    const int heads = item.worker.pass.streamed_heads;
    Step step{item.blocks.end - 1, (item.blocks.end * heads + 1) % 2};
    visit(step, std::false_type{});
    for (int left = heads;;) {
      if (--left == 0) {
        left = heads;
        if (--step.block < item.blocks.begin) return step.parity;
      }
      step.parity ^= 1;
      visit(step, std::true_type{});
    }
  }

  /// Hands on dK (0) or dV (1).
  template <int kBlocks>
  DELTARELAY_DEVICE static void give(Item& item, int which, const Block (&sum)[kBlocks]) {
    const PassArguments& pass = item.worker.pass;
    if (pass.sums[0].shares != nullptr) {
      for_each_block<kBlocks / kTileBlocks>([&](int strip) { item.outbox.stage(sum + strip * kTileBlocks); });
    }
    item.outbox.flush();
    if (pass.sums[0].shares != nullptr) return;
    const float factor = (which == 0 ? pass.scale : 1) * item.gains.undo(which);
    item.worker.store(which, sum, {factor, factor});
  }

  DELTARELAY_DEVICE static void send(const PassArguments& pass, Memory<Config>& memory, int warpgroup) {
    Sender<Config> sender(pass, memory, warpgroup);
    follow_tickets<false>(pass, memory, [&](const Ticket& ticket) { sender.send_item(ticket); });
    wait_for_stores();
  }
};

/// Up to head sizes 192/128, a warpgroup holds dK and dV of 64 keys. The registers then have room for only one of S, dP
/// and dQ at a time.
template <class Sizes>
struct Narrow : OnePass<Narrow<Sizes>, Sizes> {
  using E = typename Sizes::E;
  using Item = typename OnePass<Narrow, Sizes>::Item;
  using Exchange = hopper::Exchange<E, 1>;
  static constexpr int kStrips = Sizes::kFirst / kTile;
  static constexpr bool kHoldsKeys = kStrips == 2;
  static constexpr int kFirstStages = kStrips == 2 ? 3 : 2;
  static constexpr int kSecondStages = kFirstStages;
  static constexpr int kKeyShares = kStrips + Sizes::kSecond / kTile;

  struct Registers {
    Block grad_keys[Sizes::kFirst / kBlock] = {};
    Block grad_values[Sizes::kSecond / kBlock] = {};
    Operand<E> keys[Sizes::kFirst / kBlock];  ///< Where `kHoldsKeys`.
  };

  /// The warpgroups take a third strip of dQ in alternate steps.
  DELTARELAY_DEVICE static bool takes_third(int warpgroup, int place) {
    return kStrips == 3 && (place & 1) == warpgroup;
  }

  template <class Visitor>
  DELTARELAY_DEVICE static void query_strips(int warpgroup, int place, Visitor visit) {
    DELTARELAY_NO_UNROLL
    for (int strip = warpgroup; strip < 3; strip = strip < 2 && takes_third(warpgroup, place) ? 2 : 3) visit(strip);
  }

  DELTARELAY_DEVICE static KeyShare key_share(int /*warpgroup*/, int number) {
    return number < kStrips ? KeyShare{0, number} : KeyShare{1, number - kStrips};
  }

  /// Once the warpgroup has staged its first strip of a step's dQ.
  DELTARELAY_DEVICE static void end_queries(Item& item, unsigned step, int parity) {
    Exchange& exchange = item.worker.memory.exchange;
    if (!takes_third(item.worker.warpgroup(), parity)) return exchange.scores_pipe.release(step);
    Strip grad_queries;
    begin();
    start_transposed(grad_queries, exchange.grad_scores[step % 2], item.worker.own_first(), 2);
    item.outbox.flush();
    finish(grad_queries);
    exchange.scores_pipe.release(step);
    item.outbox.stage(grad_queries);
  }

  /// P^T, rounded.
  DELTARELAY_DEVICE static void find_weights(Item& item, unsigned step, int block, const Registers& own,
                                             const QueryColumns& queries, OperandStrip<E>& weights) {
    const Worker<Narrow>& worker = item.worker;
    Strip scores;
    worker.memory.first_pipe.wait(step);
    begin();
    if constexpr (kHoldsKeys) {
      start_steps(scores, own.keys, worker.first(step).address_over_16());
      commit_products();
    } else {
      start_pairs(scores, worker.own_first(), worker.own_row(), worker.first(step));
    }
    item.outbox.flush();
    finish(scores);
    recompute_weights(scores, worker.pass.scale, queries);
    worker.hide(scores, block, item.open, 0);
    round_strip(weights, scores);
  }

  template <bool kFollows>
  DELTARELAY_DEVICE static void add_block(Item& item, Step place, Registers& own) {
    Worker<Narrow>& worker = item.worker;
    Memory<Narrow>& memory = worker.memory;
    Exchange& exchange = memory.exchange;
    const unsigned step = worker.progress.steps++;
    const QueryColumns queries{memory.constants[memory.first_pipe.stage(step)]};
    OperandStrip<E> weights;
    find_weights(item, step, place.block, own, queries, weights);

    Strip grad_weights;
    memory.second_pipe.wait(step);
    begin(own.grad_values, weights);
    start_pairs(grad_weights, memory.own_second, worker.own_row(), worker.second(step));
    start_sum(own.grad_values, weights, worker.second(step));
    finish(grad_weights, weights, own.grad_values);
    memory.second_pipe.release(step);

    OperandStrip<E> grad_scores;
    score_gradients(grad_scores, weights, grad_weights, queries, item.gains);
    PhaseBarrier& published = exchange.scores_pipe.acquire(step);
    store_strip(exchange.grad_scores[step % 2][worker.half()], worker.warp, grad_scores);

    Strip grad_queries;
    if constexpr (kFollows) exchange.scores_pipe.wait(step - 1);
    begin(own.grad_keys, grad_scores);
    if constexpr (kFollows) {
      start_transposed(grad_queries, exchange.grad_scores[(step - 1) % 2], worker.own_first(), worker.warpgroup());
    }
    start_sum(own.grad_keys, grad_scores, worker.first(step));
    fence_shared_for_async();
    arrive_as_warp(published);
    if constexpr (kFollows) {
      finish<1>(grad_queries);
      item.outbox.stage(grad_queries);
    }
    finish(own.grad_keys);
    memory.first_pipe.release(step);
    if constexpr (kFollows) end_queries(item, step - 1, place.parity ^ 1);
  }

  DELTARELAY_DEVICE static void add_blocks(Item& item, Registers& own) {
    Worker<Narrow>& worker = item.worker;
    Exchange& exchange = worker.memory.exchange;
    worker.memory.own_pipe.wait(worker.progress.own);
    if constexpr (kHoldsKeys) {
      worker.own_first().read(own.keys, worker.warp * kBlock);
      pin(own.keys);
    }
    const int parity = Narrow::for_each_item_step(
        item, [&](Step step, auto follows) { add_block<decltype(follows)::value>(item, step, own); });

    const unsigned last = worker.progress.steps - 1;
    Strip grad_queries;
    exchange.scores_pipe.wait(last);
    begin();
    start_transposed(grad_queries, exchange.grad_scores[last % 2], worker.own_first(), worker.warpgroup());
    item.outbox.flush();
    finish(grad_queries);
    item.outbox.stage(grad_queries);
    end_queries(item, last, parity);
    worker.memory.own_pipe.release(worker.progress.own++);
  }

  DELTARELAY_DEVICE static void compute(Worker<Narrow>& worker) {
    Item item{worker};
    Registers own;
    if (!item.blocks.empty()) add_blocks(item, own);
    Narrow::give(item, 0, own.grad_keys);
    Narrow::give(item, 1, own.grad_values);
  }
};

/// At head size 256, dK and dV of 128 keys would fill all registers of a multiprocessor. So a pair of blocks shares the
/// item, with 64 keys each. The first warpgroup computes S, P and dV, and the second dP, dS and dK. The blocks swap
/// their dS^T, and each warpgroup computes a quarter of dQ's columns. Of its K or V, a warpgroup holds in registers the
/// half of the columns that the block does not keep in shared memory.
template <class Sizes>
struct Wide : OnePass<Wide<Sizes>, Sizes> {
  using E = typename Sizes::E;
  using Item = typename OnePass<Wide, Sizes>::Item;
  using Exchange = hopper::Exchange<E, 2>;
  static constexpr int kPeers = 2;
  static constexpr int kFirstStages = 2;
  static constexpr int kSecondStages = 1;
  static constexpr int kKeyShares = Sizes::kFirst / kTile;
  static constexpr int kHalf = Sizes::kFirst / 2;

  using Total = Block[Sizes::kFirst / kBlock];
  using Held = Operand<E>[kHalf / kBlock];

  template <class Visitor>
  DELTARELAY_DEVICE static void query_strips(int warpgroup, int /*place*/, Visitor visit) {
    visit(2 * rank_in_pair() + warpgroup);
  }

  DELTARELAY_DEVICE static KeyShare key_share(int warpgroup, int number) { return {1 - warpgroup, number}; }

  /// The first warpgroup may be two steps ahead, so the steps alternate between two barriers.
  DELTARELAY_DEVICE static int weights_barrier(unsigned step) { return 1 + static_cast<int>(step % 2); }

  DELTARELAY_DEVICE static void read_held(const Worker<Wide>& worker, const Rows& rows, Held& held) {
    const int first = (1 - rank_in_pair()) * kHalf;
    DELTARELAY_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = worker.row() + block_row(2 * half);
      const int width = row < 0 ? 0 : rows.width - first;
      const E* const place = row_of<E>(rows, worker.ticket().tile.band.row_begin + max(row, 0), worker.head());
      for_each_block<kHalf / 8>([&](int group) {
        const int column = first + 8 * group + block_column(0);
        held[group / 2].pair[group % 2 * 2 + half] =
            8 * group < width ? *reinterpret_cast<const uint32_t*>(place + column) : 0;
      });
    }
    pin(held);
  }

  /// Starts S^T or dP^T, as one group. The warpgroup's rows of `kept` start at `row`.
  template <int kRows>
  DELTARELAY_DEVICE static void start_halves(Strip& pairs, const Held& held, const Panel<E, kRows, kHalf>& kept,
                                             int row, const Panel<E, kTile, Sizes::kFirst>& right) {
    const int strip = 2 * rank_in_pair();
    begin();
    start_steps(pairs, held, right.address_over_16(0, 2 - strip));
    start_steps<E, kHalf / kBlock, kRows, true>(pairs, kept.address_over_16(row), right.address_over_16(0, strip));
    commit_products();
  }

  /// P^T passes to the second warpgroup in the place of dS^T.
  DELTARELAY_DEVICE static void start_values(Item& item, unsigned step, int block, const Held& keys, Total& sum) {
    const Worker<Wide>& worker = item.worker;
    Memory<Wide>& memory = worker.memory;
    Strip scores;
    memory.first_pipe.wait(step);
    start_halves(scores, keys, worker.own_first(), worker.own_row(), worker.first(step));
    item.outbox.flush();
    finish(scores);

    OperandStrip<E> weights;
    recompute_weights(scores, worker.pass.scale, QueryColumns{memory.constants[memory.first_pipe.stage(step)]});
    worker.hide(scores, block, item.open, 0);
    round_strip(weights, scores);
    memory.exchange.scores_pipe.acquire(step);
    store_strip(memory.exchange.grad_scores[step % 2][worker.half()], worker.warp, weights);
    signal_warpgroup(weights_barrier(step));
    memory.first_pipe.release(step);

    memory.second_pipe.wait(step);
    begin(sum, weights);
    start_sum(sum, weights, worker.second(step));
  }

  DELTARELAY_DEVICE static void start_keys(Item& item, unsigned step, const Held& values, Total& sum) {
    const Worker<Wide>& worker = item.worker;
    Memory<Wide>& memory = worker.memory;
    Strip grad_weights;
    memory.second_pipe.wait(step);
    start_halves(grad_weights, values, memory.own_second, 0, worker.second(step));
    item.outbox.flush();
    memory.first_pipe.wait(step);
    finish(grad_weights);
    memory.second_pipe.release(step);

    Tile<E>& tile = memory.exchange.grad_scores[step % 2][worker.half()];
    OperandStrip<E> grad_scores;
    await_warpgroup(weights_barrier(step));
    for_each_block([&](int b) { grad_scores[b] = tile.load(worker.warp % 4, b); });
    score_gradients(grad_scores, grad_scores, grad_weights,
                    QueryColumns{memory.constants[memory.first_pipe.stage(step)]}, item.gains);
    store_strip(tile, worker.warp, grad_scores);
    begin(sum, grad_scores);
    start_sum(sum, grad_scores, worker.first(step));

    PhaseBarrier& published = memory.exchange.scores_pipe.full(step);
    fence_shared_for_async();
    arrive_as_warp(published);
    if (is_elected()) {
      E* const rows = tile.data + worker.warp % 4 * kBlock * kTile;
      copy_to_peer(rows, rows, Exchange::kWarpBytes, published);
      published.arrive_expecting(Exchange::kWarpBytes);
    }
    __syncwarp();
  }

  DELTARELAY_DEVICE static void start_queries(const Worker<Wide>& worker, unsigned step, Strip& grad_queries) {
    Exchange& exchange = worker.memory.exchange;
    exchange.scores_pipe.wait(step);
    begin();
    start_transposed(grad_queries, exchange.grad_scores[step % 2], worker.own_first(), worker.warpgroup());
  }

  DELTARELAY_DEVICE static void end_queries(Item& item, unsigned step, Strip& grad_queries) {
    finish(grad_queries);
    item.worker.memory.exchange.scores_pipe.release(step);
    item.outbox.stage(grad_queries);
  }

  template <bool kOfValues>
  DELTARELAY_DEVICE static void add_blocks(Item& item, Total& sum) {
    Worker<Wide>& worker = item.worker;
    Memory<Wide>& memory = worker.memory;
    Held held;
    read_held(worker, worker.pass.own[kOfValues ? 0 : 1], held);
    memory.own_pipe.wait(worker.progress.own);
    Wide::for_each_item_step(item, [&](Step place, auto follows) {
      constexpr bool kFollows = decltype(follows)::value;
      const unsigned step = worker.progress.steps++;
      Strip grad_queries;
      kOfValues ? start_values(item, step, place.block, held, sum) : start_keys(item, step, held, sum);
      if constexpr (kFollows) start_queries(worker, step - 1, grad_queries);
      finish<(kFollows ? 1 : 0)>(sum);
      kOfValues ? memory.second_pipe.release(step) : memory.first_pipe.release(step);
      if constexpr (kFollows) end_queries(item, step - 1, grad_queries);
    });
  }

  DELTARELAY_DEVICE static void compute(Worker<Wide>& worker) {
    Item item{worker};
    Total sum = {};
    if (!item.blocks.empty()) {
      worker.warpgroup() == 0 ? add_blocks<true>(item, sum) : add_blocks<false>(item, sum);
      Strip grad_queries;
      item.outbox.flush();
      start_queries(worker, worker.progress.steps - 1, grad_queries);
      end_queries(item, worker.progress.steps - 1, grad_queries);
      worker.memory.own_pipe.release(worker.progress.own++);
    }
    Wide::give(item, 1 - worker.warpgroup(), sum);
  }
};

}  // namespace

void all_gradients(const PassArguments& arguments, int multiprocessors, void* stream) {
  with_sizes(arguments, [&]<class Sizes>(Sizes) {
    if constexpr (Sizes::kFirst == 256) {
      launch_config<Wide<Sizes>>(arguments, multiprocessors, stream);
    } else if constexpr (Sizes::kFirst > 64) {
      launch_config<Narrow<Sizes>>(arguments, multiprocessors, stream);
    }
  });
}

}  // namespace deltarelay::cuda::attention::hopper
