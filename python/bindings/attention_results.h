// The results and gradients of attention, whether dense or sparse.
#pragma once

#include <span>
#include <utility>

#include "deltarelay/attention.h"
#include "results.h"

namespace deltarelay::python {

inline AttentionResult result_of(const nb::tuple& result, const char* op) {
  return {view_of(result[0], op, "output"), view_of(result[1], op, "row_max"), view_of(result[2], op, "row_sum")};
}

template <class Call>
nb::tuple run_into(AttentionResult& result, std::span<const std::int64_t> shape, DType dtype, Results results,
                   const Call& call) {
  results.tensor(shape, dtype, result.output);
  results.tensor(shape.first(2), DType::float32, result.row_max);
  results.tensor(shape.first(2), DType::float32, result.row_sum);
  return results.run(call);
}

/// Those of q, k and v.
template <class Call>
nb::tuple run_for_gradients(nb::object q, Call& call) {
  Results gradients(std::move(q), call.inputs.q);
  gradients.like(call.inputs.q, call.grad_q);
  gradients.like(call.inputs.k, call.grad_k);
  gradients.like(call.inputs.v, call.grad_v);
  return gradients.run(call);
}

}  // namespace deltarelay::python
