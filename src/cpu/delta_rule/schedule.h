// Cuts a call into tasks, the longest first. No cut changes the order of any sum.
#pragma once

#include <vector>

#include "cpu/delta_rule/tasks.h"

namespace deltarelay::cpu {

/// In the order of the tokens.
std::vector<Document> list_documents(const DeltaRuleProblem& problem);

/// Whole groups of heads where `share_keys` and there are plenty, else single heads, else strips of their states.
std::vector<ChainTask> schedule_chains(const DeltaRuleProblem& problem, const std::vector<Document>& documents,
                                       int threads, bool share_keys);

struct BackwardSchedule {
  std::vector<ChainTask> boundaries;  ///< For the documents that are split into segments; these run first.
  std::vector<SegmentTask> segments;
};

/// Whether `schedule_backward` can split a document, whatever the lengths.
bool backward_may_split(const DeltaRuleProblem& problem, int threads);

BackwardSchedule schedule_backward(const DeltaRuleProblem& problem, const std::vector<Document>& documents,
                                   int threads);

}  // namespace deltarelay::cpu
