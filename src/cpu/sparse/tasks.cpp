// The sparse kernels of the instruction set that the build names.
#include "cpu/sparse/tasks.h"

#include "cpu/sparse/attention.h"
#include "cpu/sparse/loss.h"
#include "cpu/sparse/selection.h"

namespace deltarelay::cpu::sparse::DELTARELAY_TARGET {
namespace {

template <class Kernel, class Params>
std::size_t scratch_bytes(const Params& params) {
  Arena arena;
  const Kernel kernel(params, arena);
  return arena.bytes();
}

template <class Kernel, class Params>
void run(const Params& params, const PackedKeys& keys, const Work& work, Buffer scratch) {
  Arena arena(scratch);
  Kernel kernel(params, arena);
  for (std::int64_t index = 0; index < work.queries.queries; ++index) kernel.run(keys, work, index);
}

}  // namespace

extern constinit const TargetKernels kKernels = {
    .pack = pack,
    .unpack = unpack,
    .selection = {scratch_bytes<Selection>, run<Selection>},
    .forward = {scratch_bytes<Forward>, run<Forward>},
    .backward = {scratch_bytes<Backward>, run<Backward>},
    .loss_forward = {scratch_bytes<LossForward>, run<LossForward>},
    .loss_backward = {scratch_bytes<LossBackward>, run<LossBackward>},
};

}  // namespace deltarelay::cpu::sparse::DELTARELAY_TARGET
