// The ranks compare each call before its first step: on the host under `check_calls`, or else on the device.
#pragma once

#include <cstdint>
#include <utility>

#include "core/checker.h"
#include "deltarelay/context.h"
#include "deltarelay/convolution.h"
#include "deltarelay/delta_rule.h"
#include "launch/launcher.h"
#include "parallel/agreement.h"

namespace deltarelay {

using parallel::fingerprint;
using parallel::Terms;

// The Python module calls these two, so the library exports them. They are no part of the public API.

/// How many calls the ranks have begun to compare. A failed call that has not raised this still has to be refused.
DELTARELAY_API std::int64_t compared_calls(const Context& context);
/// The next call is the backward of the forward after which `compared_calls` was `place`.
DELTARELAY_API void name_forward(const Context& context, std::int64_t place);

struct Signature {
  bool backward = false;
  Terms terms;  ///< What the messages depend on, and the options without which the ranks compute different functions.
  decltype(SpoilParams::results) results;
};

inline constexpr const char* kSizes = "the sizes, types and states";

// The mixer's is made of these.
Signature signature_of(const ConvolutionForward& call);
Signature signature_of(const ConvolutionBackward& call);
Signature signature_of(const DeltaRuleForward& call);
Signature signature_of(const DeltaRuleBackward& call);

/// Returns `SpoilParams::differ`, which is absent unless the device compares.
TensorView compare_calls(const Checker& check, const Context& context, const Signature& signature, Launcher& launcher);

/// The steps, after the ranks have compared `sign()` if the context asks for that. By then every check has passed.
template <class Sign, class Steps>
auto agreed(const Checker& check, const Context* context, Sign sign, Steps steps) {
  return [&check, context, sign, steps = std::move(steps)](Launcher& launcher) {
    if (context == nullptr || !(context->options().check_calls || context->options().watch_calls)) {
      return steps(launcher);
    }
    const Signature signature = launcher.live() ? sign() : Signature{};
    const TensorView differ = compare_calls(check, *context, signature, launcher);
    steps(launcher);
    if (differ.present()) launcher.run(SpoilParams{differ, signature.results});
  };
}

}  // namespace deltarelay
