#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "support/backend.h"
#include "support/case.h"
#include "support/errors.h"

namespace deltarelay::testing {

/// The tensors and parameters of one case on one back end. Results, saved memory and workspace start as NaN.
/// A test may change the parameters before it runs them.
class Call {
 public:
  Call(const Backend& backend, const Case& test, const Inputs& inputs);

  /// Runs each kernel that the case asks for, and reads the results.
  [[nodiscard]] Results run() const;
  void run_forward() const;
  void run_backward() const;

  /// Throws std::logic_error if a kernel wrote outside a result.
  [[nodiscard]] Results results() const;

  DeltaRuleForwardParams forward;
  DeltaRuleBackwardParams backward;
  StateSummaryParams state_summary;
  GradientSummaryParams gradient_summary;

 private:
  TensorView add_input(const Values& values, DType dtype, const Shape& shape, Layout layout);
  TensorView add_result(const std::string& name, DType dtype, const Shape& shape, Layout layout);
  DeltaRuleProblem make_problem(const Inputs& inputs);
  void add_backward(const Inputs& inputs);
  void add_summaries();
  template <class Params>
  void launch(const Params& params) const;

  Backend backend_;
  Case test_;
  std::vector<GuardedTensor> inputs_;
  std::map<std::string, GuardedTensor> results_;
  std::optional<GuardedBuffer> saved_;
  std::optional<GuardedBuffer> range_summaries_;
};

/// The error of each result against the reference.
Errors run_case(const Backend& backend, const Case& test, const Inputs& inputs);
Errors run_case(const Backend& backend, const Case& test);

}  // namespace deltarelay::testing
