#include "ops/comparison.h"

#include "parallel/agreement.h"
#include "parallel/context_state.h"

namespace deltarelay {

std::int64_t compared_calls(const Context& context) { return parallel::ContextState::of(context).compared_calls; }

void name_forward(const Context& context, std::int64_t place) {
  parallel::ContextState::of(context).next_forward = place;
}

TensorView compare_calls(const Checker& check, const Context& context, const Signature& signature, Launcher& launcher) {
  const parallel::ContextState& state = parallel::ContextState::of(context);
  Communicator& communicator = *state.row().communicator;
  if (communicator.size() == 1) return {};
  // As a distance, since ranks that have once mixed up their contexts count differently from then on.
  const std::int64_t forward = launcher.live() ? state.next_forward.exchange(kUnknownTerm) : kUnknownTerm;
  Terms terms{{"the direction, forward or backward,", signature.backward},
              {"cp_context", state.fingerprint},
              {"the order of the backwards", forward == kUnknownTerm ? forward : state.compared_calls - forward}};
  terms.insert(terms.end(), signature.terms.begin(), signature.terms.end());
  if (launcher.live()) {
    parallel::throw_earlier_difference(check, communicator);
    ++state.compared_calls;
  }
  if (!context.options().check_calls) return parallel::agree_later(check, communicator, terms, launcher);
  if (launcher.live()) parallel::agree<RuntimeError>(check, communicator, terms);
  return {};
}

}  // namespace deltarelay
