#pragma once

#include "deltarelay/serving.h"
#include "fields.h"

namespace deltarelay::python {

/// From `Slots` in _slots.py.
inline Slots slots_of(const nb::tuple& slots, const char* op) {
  const Fields slot(slots, op);
  return {.state_indices = slot.view<"state_indices">(),
          .has_initial_state = slot.view<"has_initial_state">(),
          .num_accepted_tokens = slot.view<"num_accepted_tokens">(),
          .checkpoint_indices = slot.view<"checkpoint_indices">(),
          .checkpoint_every = slot.integer<"checkpoint_every">().value_or(0)};
}

}  // namespace deltarelay::python
