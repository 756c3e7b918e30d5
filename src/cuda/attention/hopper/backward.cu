// The backward pass on Hopper. A block of queries computes S = Q K^T, dP = dO V^T and dQ += dS K. A block of keys
// computes their transposes, with dK += dS^T Q and dV += P^T dO. Each result is then summed in the registers of one
// block.
//
// The backward of one pass spares two of those seven products: its blocks of keys also compute their share of dQ, and
// add all three gradients to memory, in an order that varies.
#include "cuda/attention/hopper/pipeline.cuh"
#include "cuda/attention/score_gradients.cuh"
#include "cuda/attention/shares.cuh"

namespace deltarelay::cuda::attention::hopper {
namespace {

/// The first result is dQ or dK, and the second is dV. `all` is dK, dV and dQ.
enum class Results : uint8_t { first, second, both, all };

template <class Sizes, Side kOwnSide, Results kResults>
struct Backward : Sizes {
  using E = typename Sizes::E;
  static constexpr Side kSide = kOwnSide;
  static constexpr bool kGivesFirst = kResults != Results::second;
  static constexpr bool kGivesSecond = kResults != Results::first;
  static constexpr bool kGivesAll = kResults == Results::all;
  static constexpr bool kIsNarrow = Sizes::kFirst <= 128;

  static constexpr int kColumns = kConstantRows;
  static constexpr bool kOwnsSecond = kGivesFirst;
  static constexpr int kFirstStages = kIsNarrow && !kGivesAll ? 4 : Sizes::kSecond <= 128 ? 3 : 2;
  static constexpr int kSecondStages = Sizes::kSecond > 128 && kOwnsSecond ? 1 : kFirstStages;

  static constexpr bool kTakesTurns = true;

  struct Totals {
    Block first[Sizes::kFirst / kBlock] = {};
    Block second[Sizes::kSecond / kBlock] = {};
  };

  /// The warpgroup's rows of q and dO, or of k and v.
  class Own {
   public:
    DELTARELAY_DEVICE explicit Own(const Worker<Backward>& worker)
        : first_(worker.memory.own_first, worker.warp), second_(second_of(worker)) {}

    /// Starts S and dP, and waits for S. A turn covers only the first product: that keeps the warpgroups out of step,
    /// and the tensor cores have work while it is handed over.
    DELTARELAY_DEVICE void multiply(const Worker<Backward>& worker, unsigned step, Strip& scores,
                                    Strip& grad_weights) const {
      worker.take_turn();
      begin();
      if constexpr (kSecondStages == 1) {
        // A tensor with a single stage goes first, to be on its way again sooner.
        second_.start_pairs(grad_weights, worker.second(step));
        worker.pass_turn();
        first_.start_pairs(scores, worker.first(step));
        finish<1>(grad_weights);
        worker.memory.second_pipe.release(step);
        finish(scores);
      } else {
        first_.start_pairs(scores, worker.first(step));
        worker.pass_turn();
        if constexpr (kGivesFirst) second_.start_pairs(grad_weights, worker.second(step));
        finish<(kGivesFirst ? 1 : 0)>(scores);
      }
    }

   private:
    using Second = std::conditional_t<kOwnsSecond, OwnRows<E, Sizes::kSecond>, bool>;

    DELTARELAY_DEVICE static Second second_of(const Worker<Backward>& worker) {
      if constexpr (kOwnsSecond) {
        return {worker.memory.own_second, worker.warp};
      } else {
        return false;
      }
    }

    OwnRows<E, Sizes::kFirst> first_;
    Second second_;
  };

  /// Has the copy engine add this warp's four blocks from `strip` on to `share`.
  DELTARELAY_DEVICE static void send(const Worker<Backward>& worker, Share& share, const Block* strip) {
    Share& outgoing = worker.memory.exchange.outgoing[worker.warp];
    wait_for_store_reads();
    __syncwarp();
    write_share(outgoing, strip);
    fence_shared_for_async();
    __syncwarp();
    if (lane_index() != 0) return;
    add_floats_async(share.values, outgoing.values, sizeof(Share));
    commit_stores();
  }

  /// Writes this warp's rows of dS^T for both warpgroups. The buffer's last reader has finished: every warp has come to
  /// `exchanged` since.
  DELTARELAY_DEVICE static void publish_scores(const Worker<Backward>& worker, unsigned step,
                                               const OperandStrip<E>& grad_scores) {
    Tile<E>& tile = worker.memory.exchange.grad_scores[step % 2].tiles[0][worker.warp / 4];
    for_each_block([&](int b) {
      store_matrices<false>(tile.data + tile.template matrix_offset<false>(worker.warp % 4, b), grad_scores[b].pair);
    });
    fence_shared_for_async();
    arrive_as_warp(worker.memory.exchanged);
  }

  /// dQ += dS K over the block's 128 keys, 64 columns in each warpgroup. dK's and dV's products are still running.
  DELTARELAY_DEVICE static void finish_block_with_queries(const Worker<Backward>& worker, unsigned step, int block,
                                                          Totals& sums) {
    Memory<Backward>& memory = worker.memory;
    const int strip = worker.warp / 4;
    Strip grad_queries;
    memory.exchanged.wait(static_cast<int>(step));
    begin();
    start_transposed(grad_queries, memory.exchange.grad_scores[step % 2], memory.own_first, strip);
    const Sums& target = worker.pass.sums[2];
    const Ticket& ticket = worker.ticket();
    Share& share = target.shares[target.index(ticket.tile.query_slot + block, ticket.head, worker.warp % 4, strip)];
    finish(sums.first, sums.second, grad_queries);
    memory.first_pipe.release(step);
    memory.second_pipe.release(step);
    send(worker, share, grad_queries);
  }

  DELTARELAY_DEVICE static void finish_block(Memory<Backward>& memory, unsigned step, Totals& sums) {
    if constexpr (!kGivesFirst) memory.first_pipe.release(step);
    finish();
    if constexpr (kGivesFirst) {
      pin(sums.first);
      memory.first_pipe.release(step);
    }
    if constexpr (kGivesSecond) {
      pin(sums.second);
      memory.second_pipe.release(step);
    }
  }

  template <class Queries>
  DELTARELAY_DEVICE static void add_block(Worker<Backward>& worker, const Own& own, const Queries& queries, int block,
                                          Interval open, bool is_last, const Gains& gains, Totals& sums) {
    Memory<Backward>& memory = worker.memory;
    const unsigned step = uniform(static_cast<int>(worker.progress.steps));
    Strip weights;
    Strip grad_weights;
    memory.first_pipe.wait(step);
    memory.second_pipe.wait(step);
    own.multiply(worker, step, weights, grad_weights);
    recompute_weights(weights, worker.pass.scale, queries);
    worker.hide(weights, block, open, 0);

    OperandStrip<E> grad_scores;
    OperandStrip<E> rounded_weights;
    if constexpr (kGivesFirst) {
      finish(grad_weights);
      if constexpr (!kGivesSecond && kSecondStages > 1) memory.second_pipe.release(step);
      score_gradients(grad_scores, weights, grad_weights, queries, gains);
      pin(grad_scores);
      pin(sums.first);
    }
    if constexpr (kGivesSecond) {
      round_strip(rounded_weights, weights);
      pin(rounded_weights);
      pin(sums.second);
    }
    if (!kGivesAll && is_last) memory.own_pipe.release(worker.progress.own);

    begin();
    if constexpr (kGivesSecond) start_sum(sums.second, rounded_weights, worker.second(step));
    if constexpr (kGivesAll) publish_scores(worker, step, grad_scores);
    if constexpr (kGivesFirst) start_sum(sums.first, grad_scores, worker.first(step));
    if constexpr (kGivesAll) {
      finish_block_with_queries(worker, step, block, sums);
    } else {
      finish_block(memory, step, sums);
    }
    ++worker.progress.steps;
  }

  DELTARELAY_DEVICE static void add_blocks(Worker<Backward>& worker, Interval blocks, const Gains& gains,
                                           Totals& sums) {
    Memory<Backward>& memory = worker.memory;
    const Interval open = worker.open();
    QueryRows rows{};
    if (kSide == Side::queries)
      rows = QueryRows::of(worker.pass, worker.ticket().tile, worker.row(), worker.ticket().head);
    memory.own_pipe.wait(worker.progress.own);
    const Own own(worker);

    for (int block = blocks.end - 1, heads = members_of<Backward>(worker.pass); heads > 0;) {
      const bool is_last = heads == 1 && block == blocks.begin;
      if constexpr (kSide == Side::queries) {
        add_block(worker, own, rows, block, open, is_last, gains, sums);
      } else {
        const QueryColumns columns{memory.constants[memory.first_pipe.stage(worker.progress.steps)]};
        add_block(worker, own, columns, block, open, is_last, gains, sums);
      }
      if (--block < blocks.begin) {
        if (kGivesAll || kSide == Side::queries) break;
        block = blocks.end - 1;
        --heads;
      }
    }
    if (kGivesAll) memory.own_pipe.release(worker.progress.own);
    ++worker.progress.own;
  }

  DELTARELAY_DEVICE static void compute(Worker<Backward>& worker) {
    const int group = kSide == Side::queries || kGivesAll ? worker.pass.group : 1;
    const Gains gains =
        Gains::of<E>(worker.pass.peaks, worker.pass.heads, worker.ticket().tile, worker.ticket().head, group);
    Totals sums;
    if (const Interval blocks = worker.blocks(); !blocks.empty()) add_blocks(worker, blocks, gains, sums);
    if constexpr (kGivesAll) {
      const int key_head = worker.ticket().head / worker.pass.group;
      DELTARELAY_UNROLL
      for (int strip = 0; strip < Sums::kStrips; ++strip) {
        const int64_t index = worker.pass.sums[0].index(worker.ticket().slot, key_head, worker.warp, strip);
        send(worker, worker.pass.sums[0].shares[index], sums.first + strip * kTileBlocks);
        send(worker, worker.pass.sums[1].shares[index], sums.second + strip * kTileBlocks);
      }
    } else {
      if constexpr (kGivesFirst)
        worker.store(0, sums.first, {worker.pass.scale * gains.undo(0), worker.pass.scale * gains.undo(0)});
      if constexpr (kGivesSecond) worker.store(1, sums.second, {gains.undo(1), gains.undo(1)});
    }
  }
};

}  // namespace

void gradients(const PassArguments& arguments, Side side, int multiprocessors, void* stream) {
  with_sizes(arguments, [&]<class Sizes>(Sizes) {
    if (side == Side::queries) {
      launch_config<Backward<Sizes, Side::queries, Results::first>>(arguments, multiprocessors, stream);
    } else if constexpr (Sizes::kFirst <= 128) {
      launch_config<Backward<Sizes, Side::keys, Results::both>>(arguments, multiprocessors, stream);
    } else {
      // The registers do not hold both.
      PassArguments again = arguments;
      ++again.schedule.counter;
      launch_config<Backward<Sizes, Side::keys, Results::first>>(arguments, multiprocessors, stream);
      launch_config<Backward<Sizes, Side::keys, Results::second>>(again, multiprocessors, stream);
    }
  });
}

void all_gradients(const PassArguments& arguments, int multiprocessors, void* stream) {
  with_half_type(arguments, [&]<class E>(E) {
    using Config = Backward<Sizes<E, Sums::kColumns, Sums::kColumns>, Side::keys, Results::all>;
    launch_config<Config>(arguments, multiprocessors, stream);
  });
}

}  // namespace deltarelay::cuda::attention::hopper
