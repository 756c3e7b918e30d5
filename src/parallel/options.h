#pragma once

#include <cstdint>
#include <span>

#include "core/checker.h"
#include "deltarelay/context.h"
#include "parallel/placement.h"

namespace deltarelay::parallel {

// These check a context's options, and turn them into what the planners take.
Layout checked_layout(const Checker& check, const ContextOptions& options, std::span<const std::int64_t> boundaries,
                      int ranks);
Strategy checked_strategy(const Checker& check, const ContextOptions& options, int ranks);

const char* name_of(Method method);
const char* name_of(AttentionMethod method);

}  // namespace deltarelay::parallel
