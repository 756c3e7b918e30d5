// Prefill on a pool under a context. Each rank has a pool of its own, and ends with every document's final state in it:
// the slots are gathered, the split forward runs, its final states are shared, and they are scattered.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "deltarelay/context.h"
#include "ops/slots.h"

namespace deltarelay {

/// The slots of a call's documents, which have passed validation.
class SplitSlots {
 public:
  SplitSlots(const Checker& check, Argument tokens, const Documents& documents, const Slots& slots, const Pool& pool);

  /// `forward` has no states yet, and `model` is like them. `as_moved` restates such states, and the pool, as the
  /// gather takes them. `output` is the forward's, as [B, T, heads, width].
  template <class Forward, class AsMoved>
  void issue(Forward forward, const TensorView& model, const TensorView& pool, const TensorView& output,
             AsMoved as_moved, Launcher& launcher) const {
    const TensorView first = launcher.take_like(model);
    const TensorView last = launcher.take_like(model);
    Arena rehearsal = unallocated(2);
    forward.inputs.initial_state = launcher.live() ? first : rehearsal.take_like(model);
    forward.final_state = launcher.live() ? last : rehearsal.take_like(model);
    const ShareStates share{forward.inputs.context, forward.final_state, forward.inputs.initial_state};
    const int threads = launcher.threads();
    const std::size_t bytes = std::max(workspace_bytes(forward, threads), workspace_bytes(share, threads));
    const Execution execution{launcher.arena().take_buffer(bytes), launcher.stream(), threads};

    Sequences sequences = sequences_;
    sequences.cu_seqlens = launcher.upload(boundaries_);
    if (as_moved(model).elements() < model.elements()) launcher.zero(first);
    launcher.move_states(GatherParams{sequences, as_moved(pool), as_moved(first)});
    if (launcher.live()) {
      run(forward, execution);
      run(share, execution);
    }
    launcher.move_states(ScatterParams{sequences, as_moved(pool), as_moved(first), {}});
    zero_padding(output, launcher);
  }

 private:
  void zero_padding(const TensorView& output, Launcher& launcher) const;

  const Documents& documents_;
  std::vector<std::int64_t> boundaries_;  // As if each document had one token, or none.
  Sequences sequences_;
};

}  // namespace deltarelay
