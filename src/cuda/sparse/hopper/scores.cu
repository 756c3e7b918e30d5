// The indexer's scores on Hopper. Two warpgroups share each head's queries, and take 128 keys each.
#include "cuda/sparse/scores.cuh"

#include "cuda/device/hopper_instructions.cuh"
#include "cuda/device/panel_products.cuh"

namespace deltarelay::cuda::sparse::hopper {
namespace {

/// For keys of `kStrips` times 64 columns.
template <class E, int kStrips>
struct HopperScores {
  static constexpr int kThreads = 2 * kWarpgroup;
  static constexpr int kKeys = 256;
  static constexpr int kStages = 3;
  static constexpr int kStageStrips = kStrips;
  static constexpr int kRowBlocks = 1;
  static constexpr int kColumnBlocks = kKeys / 2 / kBlock;

  DELTARELAY_DEVICE static int first_row() { return thread_index() % kWarpgroup / kWarp * kBlock; }
  DELTARELAY_DEVICE static int first_column() { return thread_index() / kWarpgroup * kKeys / 2; }

  template <class Memory, class Request>
  DELTARELAY_DEVICE static void multiply(Block (&products)[1][kColumnBlocks], const Memory& memory, int step,
                                         int /*width*/, Request request) {
    wait_for_copies<kStages - 2>();
    fence_shared_for_async();
    __syncthreads();
    const uint32_t left = descriptor_address(memory.queries[step % kStages]);
    const uint32_t right = descriptor_address(&memory.keys[0][warp_index() / kTileBlocks * kKeys / 2 / kTile]);
    begin_products();
    for_each_step<kStrips * kTileBlocks>([&](auto constant) {
      constexpr int kStep = decltype(constant)::value;
      start_product<kIsBfloat16<E>, kKeys / 2, kStep != 0, AlongRows<kTile, kStep>, AlongRows<kKeys, kStep>>(
          reinterpret_cast<float*>(products), left, right);
    });
    commit_products();
    request();
    finish(products[0]);
  }
};

template <class E>
void launch_width(const ScoreArguments& arguments, void* stream) {
  if (arguments.q.width <= 2 * kTile) return launch_scores<E, HopperScores<E, 2>>(arguments, stream);
  launch_scores<E, HopperScores<E, 4>>(arguments, stream);
}

}  // namespace

void compute_scores(const ScoreArguments& arguments, void* stream) {
  if (arguments.q.dtype == DType::bfloat16) return launch_width<Bfloat16>(arguments, stream);
  launch_width<Float16>(arguments, stream);
}

}  // namespace deltarelay::cuda::sparse::hopper
