#pragma once

#include "deltarelay/serving.h"
#include "torch_bridge.h"

namespace deltarelay::python {

/// `slots` has the order of `Slots` in _slots.py.
inline Slots slots_of(const nb::tuple& slots, const char* op) {
  Slots result{.state_indices = view_of(slots[0], op, "state_indices"),
               .has_initial_state = view_of(slots[1], op, "has_initial_state"),
               .num_accepted_tokens = view_of(slots[2], op, "num_accepted_tokens"),
               .checkpoint_indices = view_of(slots[3], op, "checkpoint_indices")};
  const nb::object every = slots[4];
  if (!every.is_none() && !nb::try_cast(every, result.checkpoint_every)) {
    throw_type_error(op, "checkpoint_every", "an integer or None", every);
  }
  return result;
}

}  // namespace deltarelay::python
