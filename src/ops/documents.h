// Checks how a call's tokens divide into documents. Every op on packed tokens does this in the same way.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "core/checker.h"
#include "deltarelay/context.h"
#include "ops/launcher.h"

namespace deltarelay {

namespace parallel {
struct Schedule;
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
  const parallel::Schedule* schedule = nullptr;  ///< Under a context.
  std::int64_t copied_tokens = 0;
};

/// `tokens` has the shape [B, T, ...].
Documents checked_documents(const Checker& check, Argument tokens, const TensorView& cu_seqlens,
                            const TensorView& cu_seqlens_cpu, const Context* context);

/// The context's schedule for a batch, whose size comes from the argument `name`.
const parallel::Schedule& checked_schedule(const Checker& check, const Context& context, std::int64_t batch,
                                           const char* name);

/// `signature` holds the sizes, types and options that a call's messages depend on.
void compare_calls(const Checker& check, const Context& context, const std::vector<std::int64_t>& signature);

/// A backward's signature, which matches no forward's.
inline std::vector<std::int64_t> backward_of(std::vector<std::int64_t> signature) {
  signature.push_back(-1);
  return signature;
}

/// The steps, after the ranks have compared their calls if the context asks for that. By then every check has passed.
template <class Steps>
auto agreed(const Checker& check, const Context* context, std::vector<std::int64_t> signature, const Steps& steps) {
  return [&check, context, signature = std::move(signature), &steps](Launcher& launcher) {
    if (launcher.live() && context != nullptr) compare_calls(check, *context, signature);
    steps(launcher);
  };
}

}  // namespace deltarelay
