// The attention kernels of the instruction set that the build names.
#include "cpu/attention/tasks.h"

#include "cpu/attention/backward.h"
#include "cpu/attention/forward.h"
#include "cpu/attention/merge.h"

namespace deltarelay::cpu::DELTARELAY_TARGET {

extern constinit const attention::TargetKernels kAttentionKernels = {
    .forward_scratch_bytes = softmax::scratch_bytes<softmax::Forward>,
    .backward_scratch_bytes = softmax::scratch_bytes<softmax::Backward>,
    .forward = softmax::forward,
    .prepare_backward = softmax::prepare_backward,
    .backward = softmax::backward,
    .merge = softmax::merge,
};

}  // namespace deltarelay::cpu::DELTARELAY_TARGET
