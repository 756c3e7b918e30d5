// Checks how a call's sequences use the slots of a pool.
#pragma once

#include <cstdint>

#include "core/checker.h"
#include "deltarelay/serving.h"
#include "interface/requests.h"
#include "ops/documents.h"

namespace deltarelay {

enum class Phase : std::uint8_t { prefill, decode };

/// States that have passed their op's checks, in the caller's order of dimensions. Absent for a decoding without slots.
struct Pool {
  Argument states;
  std::int64_t width = 0;  ///< W for the convolution, else 0.
};

struct CheckedSlots {
  Sequences sequences;
  SlotOptions options;
};

/// `tokens` has the shape [B, T, ...]. Values on the host are checked in full. Boundaries that are not on the device
/// yet are left out of the result.
CheckedSlots checked_slots(const Checker& check, Argument tokens, const Documents& documents, const Slots& slots,
                           const Pool& pool, Phase phase);

/// What a call writes beside its pool and its output; absent if nothing.
inline Argument stop_states(const Slots& slots) {
  if (slots.draft_states.present()) return {"draft_states", slots.draft_states};
  return {"checkpoint_states", slots.checkpoint_states};
}

/// Adds the boundaries that were on the host.
inline Sequences with_boundaries(Sequences sequences, const Documents& documents, Launcher& launcher) {
  if (!documents.host_boundaries.empty()) sequences.cu_seqlens = launcher.upload(documents.host_boundaries);
  return sequences;
}

/// The inputs without their pool, whose rows are not the documents.
template <class Inputs>
Inputs without_pool(const Checker& check, Inputs inputs, bool pooled, Phase phase) {
  if (inputs.context != nullptr && phase == Phase::decode) check.fail("cp_context must be absent in decoding, got one");
  if (pooled) inputs.initial_state = {};
  return inputs;
}

}  // namespace deltarelay
