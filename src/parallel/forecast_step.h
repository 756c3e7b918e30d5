// A model's forward and backward under `deltarelay.hf`, as a sum of named parts.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "parallel/forecast_model.h"

namespace deltarelay::parallel {

struct StepOptions {
  std::string checkpointing = "low_memory";  ///< Or "layers", or "none".
  bool is_frozen = false;                    ///< Whether the weights need no gradients, as under LoRA.
};

struct StepPart {
  std::string name;
  double seconds = 0;
};

struct StepForecast {
  std::vector<StepPart> parts;  ///< The same names for every model. They follow one another.
  double seconds = 0;
  StepPart slowest;
  double parameters = 0;    ///< In matrices and embeddings.
  double product_flop = 0;  ///< Of the fullest rank outside attention, with the head and what is repeated.
};

DELTARELAY_API StepForecast forecast(std::vector<std::int64_t> boundaries, int ranks, const ContextOptions& options,
                                     const HybridModel& model, const StepOptions& step, const Costs& costs);

}  // namespace deltarelay::parallel
