// An optional check of the values of a delta-rule call, which the ops themselves never judge. The Python module
// calls this, so the library exports it; it is no part of the public API.
#pragma once

#include "deltarelay/delta_rule.h"
#include "deltarelay/export.h"

namespace deltarelay {

/// Throws ValueError, with the likely cause, if g lies outside [-inf, 0] or beta outside [0, 2], or `cu_seqlens` is
/// bad. Padding is left out. A tensor that the options have the kernels activate may hold anything but NaN.
///
/// It reads `g`, `beta`, `cu_seqlens`, `options` and `context`. The tensors lie on the host. `g` and `beta` are float32
/// [B, T, n] for any n, so each token's least and greatest value can stand for all of them. `op` starts the message.
DELTARELAY_API void check_values(const char* op, const DeltaRuleInputs& inputs);

}  // namespace deltarelay
