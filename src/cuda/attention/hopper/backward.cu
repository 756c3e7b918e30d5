// The backward of two passes on Hopper. A block of queries computes S = Q K^T, dP = dO V^T and dQ += dS K. A block of
// keys computes their transposes, with dK += dS^T Q and dV += P^T dO. Each result is then summed in the registers of
// one block.
#include "cuda/attention/hopper/pipeline.cuh"
#include "cuda/attention/score_gradients.cuh"

namespace deltarelay::cuda::attention::hopper {
namespace {

/// The first result is dQ or dK, and the second is dV.
enum class Results : uint8_t { first, second, both };

template <class Sizes, Side kOwnSide, Results kResults>
struct Backward : Sizes {
  using E = typename Sizes::E;
  static constexpr Side kSide = kOwnSide;
  static constexpr bool kGivesFirst = kResults != Results::second;
  static constexpr bool kGivesSecond = kResults != Results::first;

  static constexpr int kColumns = kConstantRows;
  static constexpr bool kOwnsSecond = kGivesFirst;
  static constexpr int kFirstStages = Sizes::kFirst <= 128 ? 4 : Sizes::kSecond <= 128 ? 3 : 2;
  static constexpr int kSecondStages = Sizes::kSecond > 128 && kOwnsSecond ? 1 : kFirstStages;

  struct Totals {
    Block first[Sizes::kFirst / kBlock] = {};
    Block second[Sizes::kSecond / kBlock] = {};
  };

  /// Starts S and dP, and waits for S. A turn covers only the first product: that keeps the warpgroups out of step,
  /// and the tensor cores have work while it is handed over.
  DELTARELAY_DEVICE static void multiply(const Worker<Backward>& worker, unsigned step, Strip& scores,
                                         Strip& grad_weights) {
    Memory<Backward>& memory = worker.memory;
    worker.take_turn();
    begin();
    if constexpr (kSecondStages == 1) {
      // A tensor with a single stage goes first, to be on its way again sooner.
      start_pairs(grad_weights, memory.own_second, worker.own_row(), worker.second(step));
      worker.pass_turn();
      start_pairs(scores, worker.own_first(), worker.own_row(), worker.first(step));
      finish<1>(grad_weights);
      memory.second_pipe.release(step);
      finish(scores);
    } else {
      start_pairs(scores, worker.own_first(), worker.own_row(), worker.first(step));
      worker.pass_turn();
      if constexpr (kGivesFirst) start_pairs(grad_weights, memory.own_second, worker.own_row(), worker.second(step));
      finish<(kGivesFirst ? 1 : 0)>(scores);
    }
  }

  template <class Queries>
  DELTARELAY_DEVICE static void add_block(Worker<Backward>& worker, const Queries& queries, int block, Interval open,
                                          bool is_last, const Gains& gains, Totals& sums) {
    Memory<Backward>& memory = worker.memory;
    const unsigned step = uniform(static_cast<int>(worker.progress.steps++));
    Strip weights;
    Strip grad_weights;
    memory.first_pipe.wait(step);
    memory.second_pipe.wait(step);
    multiply(worker, step, weights, grad_weights);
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
    if (is_last) memory.own_pipe.release(worker.progress.own);

    begin();
    if constexpr (kGivesSecond) start_sum(sums.second, rounded_weights, worker.second(step));
    if constexpr (kGivesFirst) start_sum(sums.first, grad_scores, worker.first(step));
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

  DELTARELAY_DEVICE static void add_blocks(Worker<Backward>& worker, Interval blocks, const Gains& gains,
                                           Totals& sums) {
    Memory<Backward>& memory = worker.memory;
    const Interval open = worker.open();
    QueryRows rows{};
    if (kSide == Side::queries) rows = QueryRows::of(worker.pass, worker.ticket().tile, worker.row(), worker.head());
    memory.own_pipe.wait(worker.progress.own);

    const int heads = kSide == Side::queries ? 1 : worker.pass.streamed_heads;
    for (int block = blocks.end - 1, left = heads; block >= blocks.begin;) {
      const bool is_last = left == 1 && block == blocks.begin;
      if constexpr (kSide == Side::queries) {
        add_block(worker, rows, block, open, is_last, gains, sums);
      } else {
        const QueryColumns columns{memory.constants[memory.first_pipe.stage(worker.progress.steps)]};
        add_block(worker, columns, block, open, is_last, gains, sums);
      }
      if (--left == 0) {
        left = heads;
        --block;
      }
    }
    ++worker.progress.own;
  }

  DELTARELAY_DEVICE static void compute(Worker<Backward>& worker) {
    const int group = kSide == Side::queries ? worker.pass.group : 1;
    const Gains gains = Gains::of<E>(worker.pass.peaks, worker.pass.heads, worker.ticket().tile, worker.head(), group);
    Totals sums;
    if (const Interval blocks = worker.blocks(); !blocks.empty()) add_blocks(worker, blocks, gains, sums);
    if constexpr (kGivesFirst)
      worker.store(0, sums.first, {worker.pass.scale * gains.undo(0), worker.pass.scale * gains.undo(0)});
    if constexpr (kGivesSecond) worker.store(1, sums.second, {gains.undo(1), gains.undo(1)});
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

}  // namespace deltarelay::cuda::attention::hopper
