#include "cpu/delta_rule/prefill.h"

namespace deltarelay::cpu {

void prefill_chain(const TargetKernels& target, const TensorView& carried_states, const PrefillParams& params,
                   const ChainTask& task, Buffer scratch) {
  const Requests requests{params.sequences, params.options};
  const Sequence sequence = requests[task.document.index];
  if (sequence.padding) return;
  TensorView state = state_at(params.pool, sequence.first_slot);
  std::int64_t done = 0;
  const auto run_up_to = [&](std::int64_t end, const TensorView& result, const TensorView& output) {
    ChainTask part = task;
    part.document.begin += done;
    part.document.length = end - done;
    target.forward({params.problem, {state, sequence.index}, output, {result, sequence.index}}, part, scratch);
  };

  // The chain pauses only between chunks. A stop within a chunk branches off from there.
  for (std::int64_t stop = 0; stop < requests.stops(sequence); ++stop) {
    const TensorView checkpoint = requests.stop_state(params.pool, sequence, stop);
    if (!checkpoint.present()) continue;
    const std::int64_t tokens = requests.tokens_before(sequence, stop);
    if (const std::int64_t whole = tokens / kTile * kTile; whole > done) {
      const TensorView carried = state_at(carried_states, sequence.index);
      run_up_to(whole, carried, params.output);
      state = carried;
      done = whole;
    }
    run_up_to(tokens, checkpoint, {});
  }
  run_up_to(sequence.length, state_at(params.pool, sequence.last_slot), params.output);
}

}  // namespace deltarelay::cpu
