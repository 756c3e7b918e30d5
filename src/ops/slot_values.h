// Checks the values of indices whose shapes and types are right.
#pragma once

#include "ops/slots.h"

namespace deltarelay {

/// Whether everything that holds draft tokens has room for a sequence of this length.
void check_draft_length(const Checker& check, const Requests& requests, const Pool& pool, std::int64_t length);

/// For tensors on the host.
void check_values(const Checker& check, const Requests& requests, const Slots& slots, const Pool& pool);

}  // namespace deltarelay
