// Plays every rank's real plans against a clock, for `deltarelay plan`. The Python module calls this, so the library
// exports it; it is no part of the public API.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "deltarelay/context.h"
#include "plan/delta_rule/costs.h"

namespace deltarelay::parallel {

/// Local work if `sender` and `receiver` are the same rank, an all-gather if both are -1, else a message.
struct Activity {
  int sender = 0;
  int receiver = 0;
  double begin_seconds = 0;
  double end_seconds = 0;
};

/// The clock starts when the summaries, which all methods share, are done.
struct PassForecast {
  int rounds = 0;                 ///< The most transfers that follow one another.
  std::int64_t total_bytes = 0;   ///< Received, by all ranks together.
  std::int64_t memory_bytes = 0;  ///< Scratch and saved memory, of the rank that needs most.
  double seconds = 0;
  std::vector<Activity> activities;
};

struct Forecast {
  std::string method;
  bool is_automatic = false;  ///< Whether "auto" chooses it.
  PassForecast forward;
  PassForecast backward;
};

DELTARELAY_API Forecast forecast(std::vector<std::int64_t> boundaries, int ranks, const ContextOptions& options,
                                 const Costs& costs);

}  // namespace deltarelay::parallel
