#include "deltarelay/logprobs.h"

#include "bindings.h"
#include "fields.h"
#include "results.h"

namespace deltarelay::python {
namespace {

using namespace nb::literals;

constexpr const char* kLogprobs = "target_logprobs";

/// From `Tensors` in _logprobs.py.
LogprobsInputs logprobs_inputs(const nb::tuple& tensors) {
  const Fields tensor(tensors, kLogprobs);
  return {.logits = tensor.view<"logits">(), .targets = tensor.view<"targets">()};
}

nb::tuple logprobs_forward(const nb::tuple& tensors) {
  LogprobsForward call{.inputs = logprobs_inputs(tensors)};
  const TensorView& logits = call.inputs.logits;
  Results results(Fields::of<"logits">(tensors), logits);
  if (logits.dims > 0) {  // Otherwise the library refuses the logits.
    auto shape = logits.shape;
    shape[logits.dims - 1] = 2;
    results.tensor(std::span(shape).first(logits.dims - 1), DType::float32, call.output);
    results.tensor(std::span(shape).first(logits.dims), DType::float32, call.logsumexp);
  }
  return results.run(call);
}

nb::object logprobs_backward(const nb::tuple& tensors, nb::handle logsumexp, nb::handle grad_output, bool overwrite) {
  LogprobsBackward call{.inputs = logprobs_inputs(tensors),
                        .logsumexp = view_of(logsumexp, kLogprobs, "logsumexp"),
                        .grad_output = view_of(grad_output, kLogprobs, "grad_output")};
  const nb::object logits = Fields::of<"logits">(tensors);
  Results results(logits, call.inputs.logits);
  call.grad_logits = call.inputs.logits;
  if (!overwrite) results.like(call.inputs.logits, call.grad_logits);
  const nb::tuple gradients = results.run(call);
  return overwrite ? logits : nb::object(gradients[0]);
}

}  // namespace

void bind_logprobs(nb::module_& module) {
  module.def("logprobs_forward", &logprobs_forward, "tensors"_a);
  module.def("logprobs_backward", &logprobs_backward, "tensors"_a, "logsumexp"_a, "grad_output"_a, "overwrite"_a);
}

}  // namespace deltarelay::python
