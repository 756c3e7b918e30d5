#pragma once

#include <nanobind/nanobind.h>

namespace deltarelay::python {

void bind_attention(nanobind::module_& module);
void bind_context(nanobind::module_& module);
void bind_convolution(nanobind::module_& module);
void bind_delta_rule(nanobind::module_& module);
void bind_forecast(nanobind::module_& module);
void bind_logprobs(nanobind::module_& module);
void bind_mixer(nanobind::module_& module);
void bind_norm(nanobind::module_& module);
void bind_sparse(nanobind::module_& module);

}  // namespace deltarelay::python
