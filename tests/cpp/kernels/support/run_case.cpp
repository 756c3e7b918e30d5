#include "support/run_case.h"

#include "support/reference.h"

namespace deltarelay::testing {
namespace {

Shape shape_of(const TensorView& view) { return {view.shape.begin(), view.shape.begin() + view.dims}; }
Shape state_shape(const Case& test) { return {test.state_rows(), test.value_heads, test.key_dim, test.value_dim}; }

}  // namespace

Call::Call(const Backend& backend, const Case& test, const Inputs& inputs) : backend_(backend), test_(test) {
  forward.problem = make_problem(inputs);
  const Shape output_shape = shape_of(forward.problem.v);
  forward.output = add_result("output", test.dtype, output_shape, test.layout);
  if (test.initial_state) {
    forward.initial_state = {add_input(inputs.initial_state, DType::float32, state_shape(test), test.state_layout),
                             test.first_state};
  }
  if (test.final_state) {
    forward.final_state = {add_result("final_state", DType::float32, state_shape(test), test.state_layout),
                           test.first_state};
  }
  backward.grad_output = add_input(inputs.grad_output, test.dtype, output_shape, test.layout);
  if (test.backward) add_backward(inputs);
  if (test.summaries) add_summaries();
}

TensorView Call::add_input(const Values& values, DType dtype, const Shape& shape, Layout layout) {
  const GuardedTensor& tensor = inputs_.emplace_back(backend_, dtype, shape, layout);
  tensor.write(values);
  return tensor.view();
}

TensorView Call::add_result(const std::string& name, DType dtype, const Shape& shape, Layout layout) {
  return results_.try_emplace(name, backend_, dtype, shape, layout).first->second.view();
}

DeltaRuleProblem Call::make_problem(const Inputs& inputs) {
  const Case& test = test_;
  const std::int64_t batch = test.batch();
  const std::int64_t tokens = batch == 0 ? 0 : test.total_tokens() / batch;
  DeltaRuleProblem problem{
      .decay_per_channel = test.rule == Rule::kda,
      .batch = batch,
      .tokens = tokens,
      .documents = test.documents(),
      .key_heads = test.key_heads,
      .value_heads = test.value_heads,
      .key_dim = test.key_dim,
      .value_dim = test.value_dim,
      .q = add_input(inputs.q, test.dtype, {batch, tokens, test.key_heads, test.key_dim}, test.layout),
      .k = add_input(inputs.k, test.dtype, {batch, tokens, test.key_heads, test.key_dim}, test.layout),
      .v = add_input(inputs.v, test.dtype, {batch, tokens, test.value_heads, test.value_dim}, test.layout),
      .g = add_input(inputs.g, test.gate_dtype, {batch, tokens, test.value_heads, test.decay_channels()}, test.layout),
      .beta = add_input(inputs.beta, test.beta_dtype, {batch, tokens, test.value_heads}, test.layout),
      .scale = test.query_scale(),
      .normalize_qk = test.normalize_qk,
      .gate = test.gate,
      .lower_bound = test.gate == GateActivation::bounded ? test.lower_bound : 0,
      .beta_sigmoid_scale = test.beta_sigmoid_scale,
      .allow_fade = test.allow_fade,
      .batch_invariant = test.batch_invariant,
  };
  if (test.packed) {
    const std::vector<std::int64_t> boundaries = test.boundaries();
    problem.cu_seqlens =
        add_input(Values(boundaries.begin(), boundaries.end()), test.index_dtype, {test.documents() + 1}, test.layout);
  }
  if (test.has_a_log()) problem.a_log = add_input(inputs.a_log, test.parameter_dtype, {test.value_heads}, test.layout);
  if (test.has_dt_bias()) {
    problem.dt_bias =
        add_input(inputs.dt_bias, test.parameter_dtype, {test.value_heads, test.decay_channels()}, test.layout);
  }
  return problem;
}

void Call::add_backward(const Inputs& inputs) {
  const DeltaRuleProblem& problem = forward.problem;
  forward.save_for_backward = true;
  forward.saved = saved_.emplace(backend_, backend_.delta_rule->saved_bytes(problem)).buffer();
  backward.problem = problem;
  backward.initial_state = forward.initial_state;
  backward.saved = forward.saved;
  if (test_.final_state) {
    backward.grad_final_state = {
        add_input(inputs.grad_final_state, DType::float32, state_shape(test_), test_.state_layout), test_.first_state};
  }
  const auto gradient_of = [&](const char* name, const TensorView& input, Layout layout) {
    return input.present() ? add_result(name, input.dtype, shape_of(input), layout) : TensorView{};
  };
  backward.grad_q = gradient_of("grad_q", problem.q, test_.layout);
  backward.grad_k = gradient_of("grad_k", problem.k, test_.layout);
  backward.grad_v = gradient_of("grad_v", problem.v, test_.layout);
  backward.grad_g = gradient_of("grad_g", problem.g, test_.layout);
  backward.grad_beta = gradient_of("grad_beta", problem.beta, test_.layout);
  backward.grad_a_log = gradient_of("grad_a_log", problem.a_log, test_.layout);
  backward.grad_dt_bias = gradient_of("grad_dt_bias", problem.dt_bias, test_.layout);
  backward.grad_initial_state = {gradient_of("grad_initial_state", forward.initial_state.rows, test_.state_layout),
                                 test_.first_state};
}

void Call::add_summaries() {
  const auto add = [&](const char* name, int columns) {
    return add_result(name, DType::float32,
                      {test_.shared_document ? 1 : test_.documents(), test_.value_heads, test_.key_dim, columns},
                      test_.state_layout);
  };
  state_summary.problem = forward.problem;
  state_summary.problem.q = {};
  state_summary.state = add("summary_state", test_.value_dim);
  if (test_.transition) state_summary.transition = add("summary_transition", test_.key_dim);
  gradient_summary.problem = forward.problem;
  gradient_summary.problem.v = {};
  gradient_summary.grad_output = backward.grad_output;
  gradient_summary.gradient = add("summary_gradient", test_.value_dim);
  if (!test_.shared_document) return;
  const Buffer ranges =
      range_summaries_.emplace(backend_, backend_.delta_rule->range_summary_bytes(forward.problem)).buffer();
  forward.range_summaries = backward.range_summaries = ranges;
  state_summary.shared = gradient_summary.shared = {*test_.shared_document, ranges, forward.saved};
}

template <class Params>
void Call::launch(const Params& params) const {
  // The workspace gets no more alignment than `Buffer` promises.
  const std::size_t bytes = backend_.delta_rule->workspace_bytes(params, test_.threads);
  const GuardedBuffer memory(backend_, Buffer::kAlignment + bytes);
  const Buffer workspace{static_cast<std::byte*>(memory.buffer().data) + Buffer::kAlignment, bytes};
  backend_.delta_rule->run(params, {.workspace = workspace, .threads = test_.threads});
  backend_.synchronize();
  memory.check_guards();
  if (saved_) saved_->check_guards();
  if (range_summaries_) range_summaries_->check_guards();
}

void Call::run_forward() const { launch(forward); }
void Call::run_backward() const { launch(backward); }

Results Call::run() const {
  if (test_.summaries) launch(state_summary);
  run_forward();
  if (test_.summaries) launch(gradient_summary);
  if (test_.backward) run_backward();
  return results();
}

Results Call::results() const {
  Results values;
  for (const auto& [name, tensor] : results_) values[name] = tensor.read();
  return values;
}

Errors run_case(const Backend& backend, const Case& test, const Inputs& inputs) {
  const Results got = Call(backend, test, inputs).run();
  Results want = reference(test, inputs);
  for (auto& [name, values] : want) {
    if (!test.shared_document || !name.starts_with("summary")) continue;
    const std::int64_t row = std::ssize(values) / test.documents();
    values = Values(values.begin() + *test.shared_document * row, values.begin() + (*test.shared_document + 1) * row);
  }
  Errors errors = compare(got, want);
  if (!backend.sixteen_bit_operands || test.dtype == DType::float32) return errors;
  // A parameter's gradient is a few sums over all tokens. Their terms may cancel while their errors add up:
  // neighbouring tokens' dg share most of their rounded products. Four tokens' worth of that is allowed for.
  for (const auto& [name, size] : parameter_term_sizes(test, inputs, want))
    errors[name] = relative_error(got.at(name), want.at(name), 2 * size);
  return errors;
}

Errors run_case(const Backend& backend, const Case& test) { return run_case(backend, test, make_inputs(test)); }

}  // namespace deltarelay::testing
