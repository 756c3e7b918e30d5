// Checks how a call's sequences use the slots of a pool.
#pragma once

#include <cstdint>

#include "core/checker.h"
#include "deltarelay/serving.h"
#include "interface/sequences.h"
#include "ops/documents.h"

namespace deltarelay {

enum class Phase : std::uint8_t { prefill, decode };

/// `tokens` has the shape [B, T, ...], and `pool_slots` counts only with `state_indices`. Values on the host are
/// checked in full. Boundaries that are not on the device yet are left out of the result.
Sequences checked_sequences(const Checker& check, Argument tokens, const Documents& documents, const Slots& slots,
                            std::int64_t pool_slots, Phase phase);

/// Adds the boundaries that were on the host.
inline Sequences with_boundaries(Sequences sequences, const Documents& documents, Launcher& launcher) {
  if (!documents.host_boundaries.empty()) sequences.cu_seqlens = launcher.upload(documents.host_boundaries);
  return sequences;
}

/// The inputs without their pool, whose rows are not the documents.
template <class Inputs>
Inputs without_pool(const Checker& check, Inputs inputs, bool pooled) {
  if (inputs.context != nullptr) check.fail("cp_context must be absent in decoding and with state_indices, got one");
  if (pooled) inputs.initial_state = {};
  return inputs;
}

}  // namespace deltarelay
