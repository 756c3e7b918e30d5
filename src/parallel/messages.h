// Messages among the ranks of a layout.
#pragma once

#include <vector>

#include "deltarelay/communicator.h"
#include "launch/launcher.h"
#include "parallel/placement.h"

namespace deltarelay::parallel {

// The communicator's operations, with the layout's ranks. A message may be empty, or go from a rank to itself.
void exchange(const Placement& placement, std::vector<Message> sends, std::vector<Message> receives,
              Launcher& launcher);
[[nodiscard]] Communicator::Finish start_exchange(const Placement& placement, std::vector<Message> sends,
                                                  std::vector<Message> receives, Launcher& launcher);
void all_gather(const Placement& placement, const TensorView& gathered, const TensorView& contribution,
                Launcher& launcher);

}  // namespace deltarelay::parallel
