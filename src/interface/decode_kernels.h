// The kernels that take the recurrence's states through slots, and the interface that each back end implements.
// Everything here has passed validation. States are [rows, HV, K, V], with any strides. They are float32, except
// that pools and scratches have any float type.
#pragma once

#include <cstddef>

#include "interface/delta_rule_params.h"
#include "interface/requests.h"

namespace deltarelay {

struct DecodeParams {
  DeltaRuleProblem problem;
  Sequences sequences;
  TensorView source;       ///< Optional: the states that sequences start from.
  TensorView destination;  ///< Optional: where states go. It is `source` itself, or overlaps nothing.
  TensorView output;
  SlotOptions options;
};

// Under a context, a prefill is the ordinary forward between the next two steps.

/// Each sequence's first state, from the pool into its row.
struct GatherParams {
  Sequences sequences;
  TensorView pool;
  TensorView rows;
};

/// Each sequence's row into its last slot. The outputs of padding sequences become zero instead. Either the output or
/// the two others may be absent.
struct ScatterParams {
  Sequences sequences;
  TensorView pool;
  TensorView rows;
  TensorView output;
};

class DecodeKernels {
 public:
  virtual ~DecodeKernels() = default;

  /// Only decoding needs a workspace.
  [[nodiscard]] virtual std::size_t workspace_bytes(const DecodeParams& params, int threads) const = 0;

  virtual void run(const DecodeParams& params, const Execution& execution) const = 0;
  virtual void run(const GatherParams& params, const Execution& execution) const = 0;
  virtual void run(const ScatterParams& params, const Execution& execution) const = 0;
};

/// Whether a state's K dimension is the denser in memory.
constexpr bool keys_are_inner(const TensorView& states) {
  return states.dims >= 0 && states.shape[2] > 1 && states.strides[2] < states.strides[3];
}

}  // namespace deltarelay
