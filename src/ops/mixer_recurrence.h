// The recurrence's forward as the mixer calls it.
#pragma once

#include "deltarelay/delta_rule.h"
#include "interface/delta_rule_kernels.h"

namespace deltarelay {

/// The fields are those of `DeltaRuleForwardParams`. Under a context they are absent.
struct MixerRecurrence : DeltaRuleForward {
  Buffer cut_states;
  bool reads_cut_states = false;
  GatedNormInputs norm;  ///< It has passed validation by the time that this runs.
};

CutStateSize cut_state_size(const DeltaRuleForward& call);
bool takes_norm(const DeltaRuleForward& call, const GatedNormInputs& norm);

std::size_t workspace_bytes(const MixerRecurrence& call, int threads);
void run(const MixerRecurrence& call, const Execution& execution);

}  // namespace deltarelay
