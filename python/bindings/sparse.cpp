#include "deltarelay/sparse.h"

#include <array>

#include "attention_results.h"
#include "bindings.h"
#include "deltarelay/context.h"
#include "fields.h"
#include "results.h"

namespace deltarelay::python {
namespace {

using namespace nb::literals;

constexpr const char* kSelect = "select_keys";
constexpr const char* kSparse = "sparse_attention";
constexpr const char* kLoss = "indexer_loss";

KeyGroups key_groups(const Fields& tensor, const Fields& option, const Context* context) {
  return {option.required_integer<"group_size">(), tensor.view<"cu_seqlens">(), context};
}

/// From `Tensors` and `Options` in _sparse/selection.py.
nb::tuple select_keys(const nb::tuple& tensors, const nb::tuple& options, const Context* context) {
  const Fields tensor(tensors, kSelect);
  const Fields option(options, kSelect);
  SelectKeys call{
      .indexer = {tensor.view<"q">(), tensor.view<"k">(), tensor.view<"weights">(), option.number<"scale">()},
      .groups = key_groups(tensor, option, context),
      .budget = option.required_integer<"budget">(),
      .include_tail = option.flag<"include_tail">()};
  const bool with_statistics = option.flag<"return_stats">();
  const std::array shape = output_shape(call);
  Results results(Fields::of<"q">(tensors), call.indexer.q);
  results.tensor(shape, DType::int32, call.indices);
  results.state(with_statistics, std::span(shape).first(1), call.row_max);
  results.state(with_statistics, std::span(shape).first(1), call.row_sum);
  return results.run(call);
}

/// From those in _sparse/attention.py.
SparseAttentionInputs sparse_inputs(const nb::tuple& tensors, const nb::tuple& options, const Context* context) {
  const Fields tensor(tensors, kSparse);
  const Fields option(options, kSparse);
  return {tensor.view<"q">(),
          tensor.view<"k">(),
          tensor.view<"v">(),
          tensor.view<"indices">(),
          key_groups(tensor, option, context),
          option.number<"scale">()};
}

nb::tuple sparse_forward(const nb::tuple& tensors, const nb::tuple& options, const Context* context) {
  SparseAttentionForward call{.inputs = sparse_inputs(tensors, options, context)};
  const TensorView& q = call.inputs.q;
  return run_into(call.result, output_shape(call), q.dtype, {Fields::of<"q">(tensors), q}, call);
}

nb::tuple sparse_backward(const nb::tuple& tensors, const nb::tuple& options, const Context* context,
                          const nb::tuple& result, nb::handle grad_output, bool deterministic) {
  SparseAttentionBackward call{.inputs = sparse_inputs(tensors, options, context),
                               .result = result_of(result, kSparse),
                               .grad_output = view_of(grad_output, kSparse, "grad_output"),
                               .deterministic = deterministic};
  return run_for_gradients(Fields::of<"q">(tensors), call);
}

/// From those in _sparse/loss.py.
IndexerLossInputs loss_inputs(const nb::tuple& tensors, const nb::tuple& options, const Context* context) {
  const Fields tensor(tensors, kLoss);
  const Fields option(options, kLoss);
  return {.indexer = {tensor.view<"index_q">(), tensor.view<"index_k">(), tensor.view<"weights">(),
                      option.number<"index_scale">()},
          .q = tensor.view<"q">(),
          .k = tensor.view<"k">(),
          .row_max = tensor.view<"row_max">(),
          .row_sum = tensor.view<"row_sum">(),
          .indices = tensor.view<"indices">(),
          .groups = key_groups(tensor, option, context),
          .scale = option.number<"scale">()};
}

nb::tuple loss_forward(const nb::tuple& tensors, const nb::tuple& options, const Context* context) {
  IndexerLossForward call{.inputs = loss_inputs(tensors, options, context)};
  const TensorView& q = call.inputs.indexer.q;
  const std::array<std::int64_t, 2> shape{q.shape[0], 3};
  Results results(Fields::of<"index_q">(tensors), q);
  results.tensor(std::span(shape).first(1), DType::float32, call.loss);
  results.tensor(shape, DType::float32, call.statistics);
  return results.run(call);
}

nb::tuple loss_backward(const nb::tuple& tensors, const nb::tuple& options, const Context* context,
                        nb::handle statistics, nb::handle grad_loss, bool deterministic) {
  IndexerLossBackward call{.inputs = loss_inputs(tensors, options, context),
                           .statistics = view_of(statistics, kLoss, "statistics"),
                           .grad_loss = view_of(grad_loss, kLoss, "grad_loss"),
                           .deterministic = deterministic};
  const Indexer& indexer = call.inputs.indexer;
  Results gradients(Fields::of<"index_q">(tensors), indexer.q);
  gradients.like(indexer.q, call.grad_q);
  gradients.like(indexer.k, call.grad_k);
  gradients.like(indexer.weights, call.grad_weights);
  return gradients.run(call);
}

}  // namespace

void bind_sparse(nb::module_& module) {
  module.def("select_keys", &select_keys, "tensors"_a, "options"_a, "context"_a.none());
  module.def("sparse_attention_forward", &sparse_forward, "tensors"_a, "options"_a, "context"_a.none());
  module.def("sparse_attention_backward", &sparse_backward, "tensors"_a, "options"_a, "context"_a.none(), "result"_a,
             "grad_output"_a, "deterministic"_a);
  module.def("indexer_loss_forward", &loss_forward, "tensors"_a, "options"_a, "context"_a.none());
  module.def("indexer_loss_backward", &loss_backward, "tensors"_a, "options"_a, "context"_a.none(), "statistics"_a,
             "grad_loss"_a, "deterministic"_a);
}

}  // namespace deltarelay::python
