// S and M of a piece, from its last chunk back: M^T follows the recurrence of dS without dO, and S = sum of dV^T V.
#include "cuda/hopper/scan.cuh"

namespace deltarelay::cuda::hopper {
namespace {

template <class Config>
struct StateSummaryStep {
  using E = typename Config::E;

  static constexpr int kSplitSteps = 4;

  /// Runs `product(left)` on strip diag(factors) as it is rounded and, with `split`, on what that left out.
  template <class Product>
  DELTARELAY_DEVICE static void multiply(const Turn<Config>& turn, const Strip& strip, const float* factors, bool split,
                                         Product product) {
    Tile<E>(&parts)[2] = turn.rounded_state();
    for_each_block([&](int b) {
      const Block scaled = factors == nullptr ? strip[b] : strip[b] * column_values(factors + b * kBlock);
      const Operand<E> rounded = round_to<E>(scaled);
      const int offset = Tile<E>::template matrix_offset<false>(turn.role.warp, b);
      store_matrices<false>(parts[0].data + offset, rounded.pair);
      if (split) store_matrices<false>(parts[1].data + offset, round_to<E>(scaled - widen(rounded)).pair);
    });
    fence_shared_for_async();
    turn.role.sync();
    DELTARELAY_NO_UNROLL
    for (int part = 0; part < (split ? 2 : 1); ++part) product(plain(parts[part]));
  }

  DELTARELAY_DEVICE static void run(const Turn<Config>& turn, State& transition, State& offset) {
    const TokenScales& scales = turn.scalars().scales;
    const TilePair<E>& exit_keys = turn.memory.exit_keys(turn.number);
    TilePair<E>& rounded = turn.rounded_state();
    TilePair<E>& remainder = turn.memory.queries(turn.role.group);  // this kernel reads no queries
    OperandStrip<E> operands;

    // dU = Ke M^T
    DELTARELAY_UNROLL
    for (int half = 0; half < 2; ++half) {
      round_strip(operands, transition.strips[half]);
      store_rows(rounded[half], turn.role.warp, operands);
      if constexpr (kSplitsGradient<E>) {
        round_remainder(operands, transition.strips[half], operands);
        store_rows(remainder[half], turn.role.warp, operands);
      }
    }
    fence_shared_for_async();
    turn.wait_until_prepared();
    turn.decay(transition);
    turn.role.sync();
    Strip gradient;
    begin(transition.strips[0], transition.strips[1]);
    turn.set_times_transpose(gradient, rounded, exit_keys);
    if constexpr (kSplitsGradient<E>) {
      add_product(gradient, plain(remainder[0]), transposed(exit_keys[0]));
      add_product(gradient, plain(remainder[1]), transposed(exit_keys[1]));
    }
    commit_products();
    finish(gradient);
    scale_columns(gradient, scales.write);

    // dV = diag(beta) T^T dU. M^T can lose only K directions, so dV is large, and worth splitting, in a few chunks
    // only.
    const bool split = kSplitsGradient<E> && turn.ticket().piece_step < kSplitSteps;
    multiply(turn, gradient, scales.beta, split, [&](auto left) {
      begin(gradient);
      add_product(gradient, left, plain(turn.stage().inverse));
      commit_products();
      finish(gradient);
    });
    scale_columns(gradient, scales.beta);

    // S += dV^T V;  M^T = diag(gamma) M^T - K+^T dV
    const auto adding_to = [](State& sum, const TilePair<E>& right) {
      return [&](auto left) {
        begin(sum.strips[0], sum.strips[1]);
        add_product(sum.strips[0], left, plain(right[0]));
        add_product(sum.strips[1], left, plain(right[1]));
        commit_products();
        finish(sum.strips[0], sum.strips[1]);
      };
    };
    turn.wait_for_values();
    multiply(turn, gradient, nullptr, split, adding_to(offset, turn.stage().values));
    multiply(turn, gradient, scales.read, split, adding_to(transition, turn.memory.keys(turn.number)));
  }
};

template <class Config>
using Consumer = SummaryConsumer<Config, StateSummaryStep<Config>>;

}  // namespace

void summarize_states(const ScanArguments& arguments, void* stream) {
  launch_scan<ScanKind::state_summary, Consumer>(arguments, stream);
}

}  // namespace deltarelay::cuda::hopper
