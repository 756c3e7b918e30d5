// Checks how a call's tokens divide into documents. Every op on packed tokens does this in the same way.
#pragma once

#include <cstdint>
#include <vector>

#include "core/checker.h"
#include "deltarelay/context.h"
#include "launch/launcher.h"

namespace deltarelay {

namespace parallel {
struct Placement;
}

/// As the kernels see them. Under a context they are this rank's pieces, and the rows of a batch are joined into one.
struct Documents {
  std::int64_t batch = 0;
  std::int64_t tokens = 0;
  std::int64_t count = 0;
  std::int64_t state_rows = 0;  ///< The documents of all ranks.
  TensorView cu_seqlens;        ///< Present where the kernels can read the caller's.
  /// Boundaries that are not on the device yet; else empty.
  std::vector<std::int64_t> host_boundaries;
  const parallel::Placement* placement = nullptr;  ///< Under a context.
  std::int64_t copied_tokens = 0;
};

/// `tokens` has the shape [B, T, ...].
Documents checked_documents(const Checker& check, Argument tokens, const TensorView& cu_seqlens,
                            const TensorView& cu_seqlens_cpu, const Context* context);

/// The context's placement for a batch, whose size comes from the argument `name`.
const parallel::Placement& checked_placement(const Checker& check, const Context& context, std::int64_t batch,
                                             const char* name);

}  // namespace deltarelay
