#pragma once

#include "deltarelay/serving.h"
#include "fields.h"
#include "results.h"

namespace deltarelay::python {

/// From `Slots` in _slots.py.
inline Slots slots_of(const nb::tuple& slots, const char* op) {
  const Fields slot(slots, op);
  return {.state_indices = slot.view<"state_indices">(),
          .has_initial_state = slot.view<"has_initial_state">(),
          .num_accepted_tokens = slot.view<"num_accepted_tokens">(),
          .checkpoint_indices = slot.view<"checkpoint_indices">(),
          .checkpoint_every = slot.integer<"checkpoint_every">().value_or(0),
          .padding_slot = slot.integer<"padding_slot">().value_or(-1),
          .checkpoint_offsets = slot.view<"checkpoint_offsets">(),
          .checkpoint_states = slot.view<"checkpoint_states">(),
          .draft_states = slot.view<"draft_states">(),
          .draft_indices = slot.view<"draft_indices">(),
          .draft_parents = slot.view<"draft_parents">(),
          .history_first = slot.optional_flag<"history_first">()};
}

/// Adds the output, which is like `model`. It is None where the caller gave `out`.
inline void add_output(Results& results, const nb::tuple& slots, const char* op, const TensorView& model,
                       TensorView& output) {
  output = Fields(slots, op).view<"out">();
  output.present() ? results.none() : results.like(model, output);
}

}  // namespace deltarelay::python
