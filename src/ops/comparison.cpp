#include "ops/comparison.h"

#include "parallel/agreement.h"
#include "parallel/schedule.h"

namespace deltarelay {

std::int64_t compared_calls(const Context& context) { return parallel::Schedules::of(context).compared_calls; }

void compare_calls(const Checker& check, const Context& context, const std::vector<std::int64_t>& signature) {
  if (!context.options().check_calls) return;
  const parallel::Schedules& schedules = parallel::Schedules::of(context);
  ++schedules.compared_calls;
  parallel::agree<RuntimeError>(check, *schedules.row().communicator,
                                {{"the op", parallel::fingerprint(check.op())},
                                 {"the direction, sizes, types and states", parallel::fingerprint(signature)}});
}

}  // namespace deltarelay
