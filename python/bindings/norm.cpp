#include "deltarelay/norm.h"

#include "bindings.h"
#include "fields.h"
#include "torch_bridge.h"

namespace deltarelay::python {
namespace {

using namespace nb::literals;

constexpr const char* kNorm = "gated_rms_norm";

/// From `Tensors` and `Options` in _norm.py.
GatedNormInputs norm_inputs(const nb::tuple& tensors, const nb::tuple& options) {
  const Fields tensor(tensors, kNorm);
  const Fields option(options, kNorm);
  const std::optional<float> eps = option.number<"eps">();
  if (!eps) throw_type_error(kNorm, "eps", "a number", nb::none());
  return {.x = tensor.view<"x">(),
          .gate = tensor.view<"gate">(),
          .weight = tensor.view<"weight">(),
          .eps = *eps,
          .activation = option.flag<"silu">() ? NormActivation::silu : NormActivation::sigmoid};
}

nb::object norm_forward(const nb::tuple& tensors, const nb::tuple& options) {
  GatedNormForward call{.inputs = norm_inputs(tensors, options)};
  const Allocator allocator(Fields::of<"x">(tensors));
  nb::object output = allocator.like(call.inputs.x, call.output);
  Invocation(call.inputs.x.device)(call, allocator);
  return output;
}

nb::tuple norm_backward(const nb::tuple& tensors, const nb::tuple& options, nb::handle grad_output, bool with_weight) {
  GatedNormBackward call{.inputs = norm_inputs(tensors, options),
                         .grad_output = view_of(grad_output, kNorm, "grad_output")};
  const GatedNormInputs& inputs = call.inputs;
  if (!inputs.x.present()) throw_type_error(kNorm, "x", "a tensor", nb::none());
  const Allocator allocator(Fields::of<"x">(tensors));
  nb::tuple gradients = nb::make_tuple(allocator.like(inputs.x, call.grad_x), allocator.like(inputs.x, call.grad_gate),
                                       allocator.like(with_weight ? inputs.weight : TensorView{}, call.grad_weight));
  Invocation(inputs.x.device)(call, allocator);
  return gradients;
}

}  // namespace

void bind_norm(nb::module_& module) {
  module.def("norm_forward", &norm_forward, "tensors"_a, "options"_a);
  module.def("norm_backward", &norm_backward, "tensors"_a, "options"_a, "grad_output"_a, "with_weight"_a);
}

}  // namespace deltarelay::python
