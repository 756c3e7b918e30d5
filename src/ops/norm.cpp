#include "deltarelay/norm.h"

#include <cmath>

#include "launch/launcher.h"

namespace deltarelay {
namespace {

/// A call that has passed validation.
template <class Call>
class GatedNorm {
 public:
  explicit GatedNorm(const Call& call) : call_(call) {
    const GatedNormInputs& inputs = call.inputs;
    check_.rows(x(), "[..., D]");
    check_.like(gate(), x());
    check_channels(weight());
    if (!std::isfinite(inputs.eps) || inputs.eps < 0)
      check_.fail("eps must be finite and at least 0, got ", inputs.eps);
    if (inputs.activation != NormActivation::silu && inputs.activation != NormActivation::sigmoid) {
      check_.fail("activation must be silu or sigmoid, got ", static_cast<int>(inputs.activation));
    }
    check_results(call);
  }

  [[nodiscard]] std::size_t workspace_bytes(int threads) const {
    return Launcher::workspace_bytes(check_, x(), threads, steps());
  }

  void run(const Execution& execution) const { Launcher::launch(check_, x(), execution, steps()); }

 private:
  [[nodiscard]] Argument x() const { return {"x", call_.inputs.x}; }
  [[nodiscard]] Argument gate() const { return {"gate", call_.inputs.gate}; }
  [[nodiscard]] Argument weight() const { return {"weight", call_.inputs.weight}; }

  [[nodiscard]] auto steps() const {
    return [this](Launcher& launcher) { launcher.run(call_); };
  }

  void check_channels(Argument argument) const {
    check_.shape(argument, {column_count(call_.inputs.x)}, "[D]");
    check_.floating(argument);
    check_.same_device(argument, x());
  }

  void check_results(const GatedNormForward& call) const {
    const Argument output{"output", call.output};
    check_.like_or_itself(output, x());
    check_.writable({output}, {gate(), weight()});
  }

  void check_results(const GatedNormBackward& call) const {
    const Argument grad_output{"grad_output", call.grad_output};
    const Argument grad_x{"grad_x", call.grad_x};
    const Argument grad_gate{"grad_gate", call.grad_gate};
    const Argument grad_weight{"grad_weight", call.grad_weight};
    check_.like(grad_output, x());
    check_.like_or_itself(grad_x, x());
    check_.like(grad_gate, x());
    if (call.grad_weight.present()) check_channels(grad_weight);
    check_.writable({grad_x, grad_gate, grad_weight}, {gate(), weight(), grad_output});
    check_.writable({grad_gate, grad_weight}, {x()});
  }

  Checker check_{"gated_rms_norm"};
  const Call& call_;
};

}  // namespace

std::size_t workspace_bytes(const GatedNormForward& call, int threads) {
  return GatedNorm(call).workspace_bytes(threads);
}
std::size_t workspace_bytes(const GatedNormBackward& call, int threads) {
  return GatedNorm(call).workspace_bytes(threads);
}

void run(const GatedNormForward& call, const Execution& execution) { GatedNorm(call).run(execution); }
void run(const GatedNormBackward& call, const Execution& execution) { GatedNorm(call).run(execution); }

}  // namespace deltarelay
