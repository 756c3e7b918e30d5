// The delta rule's kernels of the instruction set that the build names.
#include "cpu/delta_rule/tasks.h"

#include "cpu/delta_rule/backward.h"
#include "cpu/delta_rule/forward.h"
#include "cpu/delta_rule/summaries.h"

namespace deltarelay::cpu::delta_rule::DELTARELAY_TARGET {
namespace {

using namespace cpu::DELTARELAY_TARGET;

void store_floats(const TensorView& destination, const float* values) {
  const int count = static_cast<int>(destination.shape[0]);
  const Window whole{static_cast<std::byte*>(destination.data), destination.dtype, 1, count, 0, destination.strides[0]};
  for (int tile = 0; tile < tiles_for(count); ++tile) {
    Line line{};
    const Window part = whole.strips(tile, 1);
    for (int column = 0; column < part.columns; ++column) line.at[column] = values[tile * kTile + column];
    store_line(part, line);
  }
}

}  // namespace

extern constinit const TargetKernels kKernels = {
    .scan_scratch_bytes = Scan::bytes,
    .backward_scratch_bytes = Backward::bytes,
    .forward = forward,
    .state_summary = state_summary,
    .gradient_summary = gradient_summary,
    .boundary_gradients = boundary_gradients,
    .backward = backward,
    .store_floats = store_floats,
};

}  // namespace deltarelay::cpu::delta_rule::DELTARELAY_TARGET
