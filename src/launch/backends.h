// Which kernels serve a device. The environment switches are read at every call.
#pragma once

#include "core/checker.h"
#include "cpu/instruction_sets.h"
#include "interface/attention_kernels.h"
#include "interface/convolution_kernels.h"
#include "interface/decode_kernels.h"
#include "interface/delta_rule_kernels.h"
#include "interface/logprobs_kernels.h"
#include "interface/mixer_kernels.h"
#include "interface/norm_kernels.h"
#include "interface/sparse_kernels.h"
#include "interface/tensor_kernels.h"

namespace deltarelay {

struct Backend {
  const DeltaRuleKernels& delta_rule;
  const TensorKernels& tensor;
  const ConvolutionKernels& convolution;
  const DecodeKernels& decode;
  const AttentionKernels& attention;
  const NormKernels& norm;
  const LogprobsKernels& logprobs;
  const MixerKernels* mixer = nullptr;  ///< Optional.
  SparseKernels sparse;
};

/// Fails unless this build and this machine can run on the argument's device.
Backend backend_for(const Checker& check, Argument argument);

/// The widest supported set, or the one that DELTARELAY_CPU_ISA names.
cpu::InstructionSet chosen_instruction_set(const Checker& check);

}  // namespace deltarelay
