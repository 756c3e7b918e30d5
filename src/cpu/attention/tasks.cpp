// The attention kernels of the instruction set that the build names.
#include "cpu/attention/tasks.h"

#include "cpu/attention/backward.h"
#include "cpu/attention/forward.h"
#include "cpu/attention/merge.h"

namespace deltarelay::cpu::attention::DELTARELAY_TARGET {

using namespace cpu::DELTARELAY_TARGET::softmax;

extern constinit const TargetKernels kKernels = {
    .forward_scratch_bytes = scratch_bytes<Forward>,
    .backward_scratch_bytes = scratch_bytes<Backward>,
    .forward = forward,
    .prepare_backward = prepare_backward,
    .backward = backward,
    .merge = merge,
};

}  // namespace deltarelay::cpu::attention::DELTARELAY_TARGET
