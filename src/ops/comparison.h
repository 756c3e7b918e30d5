// Under `check_calls`, the ranks compare each call before its first step.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "core/checker.h"
#include "deltarelay/context.h"
#include "launch/launcher.h"

namespace deltarelay {

/// How many calls the ranks have begun to compare. A failed call that has not raised this still has to be refused. The
/// Python module calls this, so the library exports it; it is no part of the public API.
DELTARELAY_API std::int64_t compared_calls(const Context& context);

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
