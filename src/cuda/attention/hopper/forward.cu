// The forward pass on Hopper. A step starts one block's S = Q K^T together with the block before's O += P V, so that
// the softmax runs beside that product and beside the other warpgroup's two.
#include "cuda/attention/hopper/pipeline.cuh"
#include "cuda/attention/softmax.cuh"

namespace deltarelay::cuda::attention::hopper {
namespace {

template <class Sizes>
struct Forward : Sizes {
  using E = typename Sizes::E;
  static constexpr Side kSide = Side::queries;
  static constexpr int kColumns = Sizes::kSecond > 128 ? 64 : 128;
  static constexpr int kFirstStages = 2;
  static constexpr int kSecondStages = 2;
  static constexpr bool kOwnsSecond = false;
  static constexpr bool kGivesAll = false;
  static constexpr bool kTakesTurns = true;

  using Output = Block[Sizes::kSecond / kBlock];

  DELTARELAY_DEVICE static void attend(Worker<Forward>& worker, Interval blocks, Softmax& softmax, Output& output) {
    Memory<Forward>& memory = worker.memory;
    unsigned& step = worker.progress.steps;
    const Interval open = worker.open();
    Block scores[kColumns / kBlock];
    Operand<E> weights[kColumns / kBlock];

    memory.own_pipe.wait(worker.progress.own);
    const OwnRows<E, Sizes::kFirst> queries(memory.own_first, worker.warp);
    memory.first_pipe.wait(step);
    begin();
    queries.start_pairs(scores, worker.first(step));
    finish(scores);
    memory.first_pipe.release(step);
    worker.hide(scores, blocks.end - 1, open, -kInfinity);
    softmax.absorb(scores);
    round_strip(weights, scores);

    for (int block = blocks.end - 2; block >= blocks.begin; --block, ++step) {
      memory.first_pipe.wait(step + 1);
      memory.second_pipe.wait(step);
      worker.take_turn();
      begin(output, weights);
      queries.start_pairs(scores, worker.first(step + 1));
      start_sum(output, weights, worker.second(step));
      worker.pass_turn();

      finish<1>(scores);
      memory.first_pipe.release(step + 1);
      worker.hide(scores, block, open, -kInfinity);
      const RowValues shrink = softmax.absorb(scores);

      // After the first blocks, a maximum seldom grows. The branch also keeps the assembler from moving the wait for
      // the product up before the softmax.
      pin(scores);
      if (__ballot_sync(kAllLanes, shrink[0] != 1 || shrink[1] != 1) != 0) {
        finish(output);
        scale_rows(output, shrink);
      }
      finish(output, scores);
      memory.second_pipe.release(step);
      round_strip(weights, scores);
    }

    memory.own_pipe.release(worker.progress.own++);
    memory.second_pipe.wait(step);
    begin(output, weights);
    start_sum(output, weights, worker.second(step));
    finish(output);
    memory.second_pipe.release(step++);
  }

  DELTARELAY_DEVICE static void compute(Worker<Forward>& worker) {
    Softmax softmax(worker.pass.scale);
    Output output = {};
    if (const Interval blocks = worker.blocks(); !blocks.empty()) attend(worker, blocks, softmax, output);
    worker.store(1, output, softmax.finish());
    softmax.store(worker.pass, worker.pass.scale, worker.ticket().tile.band, worker.row(), worker.ticket().head);
  }
};

}  // namespace

void forward(const PassArguments& arguments, int multiprocessors, void* stream) {
  with_sizes(arguments, [&]<class Sizes>(Sizes) { launch_config<Forward<Sizes>>(arguments, multiprocessors, stream); });
}

}  // namespace deltarelay::cuda::attention::hopper
