// The backward pass on Hopper. Each result is summed in registers by one block, so no two blocks add to the same memory.
// A block of queries computes S = Q K^T, dP = dO V^T and dQ += dS K. A block of keys computes their transposes, with
// dK += dS^T Q and dV += P^T dO.
#include "cuda/attention/pipeline.cuh"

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
  static constexpr bool kIsNarrow = Sizes::kFirst <= 128;

  static constexpr int kColumns = kConstantRows;
  static constexpr bool kOwnsSecond = kGivesFirst;
  static constexpr int kFirstStages = kIsNarrow ? 4 : Sizes::kSecond <= 128 ? 3 : 2;
  static constexpr int kSecondStages = Sizes::kSecond > 128 && kOwnsSecond ? 1 : kFirstStages;
  static constexpr bool kOwnInRegisters = kIsNarrow && (kResults != Results::both || Sizes::kFirst == 64);
  static constexpr bool kTakesTurns = true;

  struct Sums {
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
      open_products();
      if constexpr (kSecondStages == 1) {
        // A tensor with a single stage goes first, to be on its way again sooner.
        second_.start_pairs(grad_weights, worker.second(step));
        worker.pass_turn();
        first_.start_pairs(scores, worker.first(step));
        close_products<1>(grad_weights);
        worker.memory.second_pipe.release(step);
        close_products<0>(scores);
      } else {
        first_.start_pairs(scores, worker.first(step));
        worker.pass_turn();
        if constexpr (kGivesFirst) second_.start_pairs(grad_weights, worker.second(step));
        close_products<(kGivesFirst ? 1 : 0)>(scores);
      }
    }

   private:
    using Second = std::conditional_t<kOwnsSecond, OwnRows<E, Sizes::kSecond, kOwnInRegisters>, bool>;

    DELTARELAY_DEVICE static Second second_of(const Worker<Backward>& worker) {
      if constexpr (kOwnsSecond) {
        return {worker.memory.own_second, worker.warp};
      } else {
        return false;
      }
    }

    OwnRows<E, Sizes::kFirst, kOwnInRegisters> first_;
    Second second_;
  };

  template <class Queries>
  DELTARELAY_DEVICE static void add_block(Worker<Backward>& worker, const Own& own, const Queries& queries, int block,
                                          Interval open, bool is_last, Sums& sums) {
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
      close_products<0>(grad_weights);
      if constexpr (!kGivesSecond && kSecondStages > 1) memory.second_pipe.release(step);
      score_gradients(grad_scores, weights, grad_weights, queries);
      pin_all(grad_scores);
      pin_all(sums.first);
    }
    if constexpr (kGivesSecond) {
      round_blocks(rounded_weights, weights);
      pin_all(rounded_weights);
      pin_all(sums.second);
    }
    if (!kOwnInRegisters && is_last) memory.own_pipe.release(worker.progress.own);

    open_products();
    if constexpr (kGivesFirst) start_sum(sums.first, grad_scores, worker.first(step));
    if constexpr (kGivesSecond) start_sum(sums.second, rounded_weights, worker.second(step));
    if constexpr (!kGivesFirst) memory.first_pipe.release(step);
    close_products<0>();
    if constexpr (kGivesFirst) {
      pin_all(sums.first);
      memory.first_pipe.release(step);
    }
    if constexpr (kGivesSecond) {
      pin_all(sums.second);
      memory.second_pipe.release(step);
    }
    ++worker.progress.steps;
  }

  DELTARELAY_DEVICE static void add_blocks(Worker<Backward>& worker, Interval blocks, Sums& sums) {
    Memory<Backward>& memory = worker.memory;
    const Interval open = worker.open();
    QueryRows rows{};
    if (kSide == Side::queries)
      rows = QueryRows::of(worker.pass, worker.ticket().tile, worker.row(), worker.ticket().head);
    memory.own_pipe.wait(worker.progress.own);
    const Own own(worker);
    if (kOwnInRegisters) memory.own_pipe.release(worker.progress.own);

    const int members = members_of<Backward>(worker.pass);
    for (int block = blocks.end - 1, member = 0; block >= blocks.begin;) {
      const bool ends_block = ++member == members;
      const bool is_last = ends_block && block == blocks.begin;
      if constexpr (kSide == Side::queries) {
        add_block(worker, own, rows, block, open, is_last, sums);
      } else {
        const QueryColumns columns{memory.constants[memory.first_pipe.stage(worker.progress.steps)]};
        add_block(worker, own, columns, block, open, is_last, sums);
      }
      if (ends_block) {
        member = 0;
        --block;
      }
    }
    ++worker.progress.own;
  }

  DELTARELAY_DEVICE static void compute(Worker<Backward>& worker) {
    Sums sums;
    if (const Interval blocks = worker.blocks(); !blocks.empty()) add_blocks(worker, blocks, sums);
    if constexpr (kGivesFirst) worker.store(0, sums.first, {worker.pass.scale, worker.pass.scale});
    if constexpr (kGivesSecond) worker.store(1, sums.second, {1, 1});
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
