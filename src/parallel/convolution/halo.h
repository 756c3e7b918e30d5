// Runs a convolution on a rank's pieces, with one exchange of halos in each pass.
#pragma once

#include <cstddef>

#include "interface/convolution_kernels.h"
#include "launch/launcher.h"
#include "parallel/placement.h"

namespace deltarelay::parallel {

/// The forward keeps the states that the pieces start from.
std::size_t halo_saved_bytes(const Placement& placement, const ConvolutionProblem& problem);

// The problem's documents are this rank's pieces, while the states have a row for each global document.
void execute(const Placement& placement, ConvolutionForwardParams params, Buffer saved, Launcher& launcher);
void execute(const Placement& placement, ConvolutionBackwardParams params, Buffer saved, Launcher& launcher);

}  // namespace deltarelay::parallel
