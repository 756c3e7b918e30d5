// The forward pass.
#include "cuda/delta_rule/hopper/forward_step.cuh"
#include "cuda/delta_rule/hopper/scan.cuh"

namespace deltarelay::cuda::hopper {
namespace {

template <class Config>
struct OutputConsumer {
  using E = typename Config::E;

  /// Sends this warp's rows of the rounded state to memory. The tiles have been written and fenced.
  DELTARELAY_DEVICE static void save_state(const Turn<Config>& turn) {
    if (turn.ticket().saved_state == nullptr || !is_elected()) return;
    const int offset = turn.role.warp * kBlock * kTile;
    DELTARELAY_UNROLL
    for (int half = 0; half < 2; ++half) {
      store_bytes_async(turn.ticket().saved_state + (2 * turn.role.group + half) * kTile * kTile + offset,
                        turn.rounded_state()[half].data + offset, kBlock * kRowBytes);
    }
    commit_stores();
  }

  /// Returns whether the piece has ended.
  DELTARELAY_DEVICE static bool step(const Turn<Config>& turn, State& state, float gain) {
    const auto save = [&] { save_state(turn); };
    Strip output;
    forward_step(turn, state, output, turn.saving(), save, gain);
    for (Block& block : output) block = block * inverse_of(gain);
    const bool last = turn.ticket().step.last;
    store_columns(turn.stage().values[turn.role.group], turn.role.warp, output);
    fence_shared_for_async();
    wait_for_store_reads();
    return last;
  }

  DELTARELAY_DEVICE static void run(Turn<Config> turn) {
    const Boundaries& boundaries = turn.arguments.boundaries;
    pass_empty_documents(turn.problem, boundaries, turn.range_index(), turn.head(), turn.first_row());
    wait_for_previous_kernel();
    for (; turn.exists(); ++turn.number) {
      const float gain =
          gains_of<E>(turn.arguments.peaks, turn.problem, turn.ticket().step.document, turn.head()).values;
      State state;
      state.load(inflow_of(boundaries, turn.ticket().step.piece(), Flow::forward, turn.range_index(), turn.head())
                     .transposed(),
                 turn.first_row(), 0, gain);
      for (; !step(turn, state, gain); ++turn.number) turn.release();
      const Piece piece = turn.ticket().step.piece();
      turn.release();
      state.store(outflow_of(boundaries, piece, Flow::forward, turn.head()).transposed(), turn.first_row(), 0,
                  inverse_of(gain));
    }
  }
};

}  // namespace

void scan_outputs(const ScanArguments& arguments, void* stream) {
  launch_scan<ScanKind::outputs, OutputConsumer>(arguments, stream);
}

}  // namespace deltarelay::cuda::hopper
