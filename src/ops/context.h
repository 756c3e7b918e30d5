#pragma once

#include "deltarelay/context.h"

namespace deltarelay {

/// Whether the layout is "zigzag" and gives some rank other tokens than "zigzag_row" would. The Python module calls
/// this, so the library exports it; it is no part of the public API.
DELTARELAY_API bool differs_from_zigzag_row(const Context& context);

}  // namespace deltarelay
