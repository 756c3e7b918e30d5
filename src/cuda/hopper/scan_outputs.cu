// The forward pass.
#include "cuda/hopper/forward_step.cuh"

namespace deltarelay::cuda::hopper {
namespace {

template <class Config>
struct OutputConsumer {
  using E = typename Config::E;

  /// Sends this warp's rows of the rounded state to memory. The tiles have been written and fenced.
  DELTARELAY_DEVICE static void save_state(const Turn<Config>& turn) {
    if (lane_index() != 0 || turn.ticket().saved_state == nullptr) return;
    const int offset = turn.role.warp * kBlock * kTile;
    DELTARELAY_UNROLL
    for (int half = 0; half < 2; ++half) {
      store_bytes_async(turn.ticket().saved_state + (2 * turn.role.group + half) * kTile * kTile + offset,
                        turn.rounded_state()[half].data + offset, kBlock * kRowBytes);
    }
    commit_stores();
  }

  DELTARELAY_DEVICE static void step(const Turn<Config>& turn, State& state) {
    const auto save = [&] { save_state(turn); };
    Strip output;
    forward_step(turn, state, output, turn.saving(), save);
    store_columns(turn.stage().values[turn.role.group], turn.role.warp, output);
    fence_shared_for_async();
    wait_for_store_reads();
  }

  DELTARELAY_DEVICE static void run(Turn<Config> turn) {
    const Boundaries& boundaries = turn.arguments.boundaries;
    pass_empty_documents(turn.problem, boundaries, turn.range_index(), turn.head(), turn.first_row());
    for (; turn.exists(); ++turn.number) {
      State state;
      state.load(inflow_of(boundaries, turn.ticket().step.piece(), Flow::forward, turn.range_index(), turn.head())
                     .transposed(),
                 turn.first_row());
      for (;; ++turn.number) {
        step(turn, state);
        if (turn.ticket().step.last) break;
        turn.release();
      }
      const Piece piece = turn.ticket().step.piece();
      turn.release();
      state.store(outflow_of(boundaries, piece, Flow::forward, turn.head()).transposed(), turn.first_row());
    }
  }
};

}  // namespace

void scan_outputs(const ScanArguments& arguments, void* stream) {
  launch_scan<ScanKind::outputs, OutputConsumer>(arguments, stream);
}

}  // namespace deltarelay::cuda::hopper
