// The mixer's decoding step as one kernel. Everything here has passed validation.
#pragma once

#include <cstdint>

#include "deltarelay/norm.h"
#include "interface/convolution_kernels.h"
#include "interface/decode_kernels.h"

namespace deltarelay {

/// The three calls that it stands for. The tensors between them have no memory, and there is no scratch and no tree.
struct MixerStepParams {
  ConvolutionUpdateParams convolution;
  DecodeParams recurrence;
  GatedNormInputs norm;
  std::int64_t most_tokens = 0;  ///< Of a sequence that is not padding.
};

class MixerKernels {
 public:
  virtual ~MixerKernels() = default;

  /// It does not depend on the number of sequences.
  [[nodiscard]] virtual bool supports(const MixerStepParams& params) const = 0;
  virtual void run(const MixerStepParams& params, const Execution& execution) const = 0;
};

}  // namespace deltarelay
