#include "ops/comparison.h"

#include "parallel/agreement.h"
#include "parallel/context_state.h"

namespace deltarelay {

std::int64_t compared_calls(const Context& context) { return parallel::ContextState::of(context).compared_calls; }

void compare_calls(const Checker& check, const Context& context, const std::vector<std::int64_t>& signature) {
  if (!context.options().check_calls) return;
  const parallel::ContextState& state = parallel::ContextState::of(context);
  ++state.compared_calls;
  parallel::agree<RuntimeError>(check, *state.row().communicator,
                                {{"the op", parallel::fingerprint(check.op())},
                                 {"the direction, sizes, types and states", parallel::fingerprint(signature)}});
}

}  // namespace deltarelay
