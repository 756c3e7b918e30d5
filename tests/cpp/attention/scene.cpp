#include "scene.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace deltarelay::testing {
namespace {

template <class Params>
void run_guarded(const AttentionKernels& kernels, const Params& params) {
  constexpr int kThreads = 2;
  const GuardedBuffer workspace(Backend{}, kernels.workspace_bytes(params, kThreads));
  kernels.run(params, {.workspace = workspace.buffer(), .threads = kThreads});
  workspace.check_guards();
}

/// A contiguous tensor [T, heads, size].
struct Tokens {
  Values values;
  std::int64_t heads;
  std::int64_t size;

  static Tokens of(const TensorView& view) { return {read_values(view), view.shape[1], view.shape[2]}; }
  [[nodiscard]] Tokens zeros() const { return {Values(values.size()), heads, size}; }
  std::span<double> row(std::int64_t token, std::int64_t head) {
    return std::span(values).subspan((token * heads + head) * size, size);
  }
};

double dot(std::span<double> a, std::span<double> b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

void add(std::span<double> sum, double factor, std::span<double> term) {
  for (std::size_t index = 0; index < sum.size(); ++index) sum[index] += factor * term[index];
}

}  // namespace

Scene::Scene(const AttentionCase& test) : test_(test) {
  problem = {.q = input(test.queries, test.heads, test.key_dim, true),
             .k = input(test.keys, test.key_heads, test.key_dim, false),
             .v = input(test.keys, test.key_heads, test.value_dim, false),
             .scale = test.scale,
             .segments = test_.segments};
  grad_output_ = input(test.queries, test.heads, test.value_dim, true);
  if (!test.masked) return;
  mask_.resize(test.heads * test.queries * test.keys);
  std::ranges::generate(mask_, [&] { return generator_() % 3 == 0; });
  problem.mask = TensorView::contiguous(mask_.data(), DType::boolean, {}, {test.heads, test.queries, test.keys});
}

TensorView Scene::input(std::int64_t tokens, std::int64_t heads, std::int64_t size, bool of_queries) {
  const GuardedTensor& tensor = inputs_.emplace_back(host_, test_.dtype, Shape{tokens, heads, size}, test_.layout);
  Values values(tensor.view().elements(), std::numeric_limits<double>::quiet_NaN());
  for (const AttentionSegment& segment : test_.segments) {
    std::generate_n(values.begin() + (of_queries ? segment.query_begin : segment.key_begin) * heads * size,
                    (of_queries ? segment.queries : segment.keys) * heads * size,
                    [&] { return std::normal_distribution()(generator_); });
  }
  tensor.write(values);
  return tensor.view();
}

Named Scene::expected() const {
  Tokens q = Tokens::of(problem.q);
  Tokens k = Tokens::of(problem.k);
  Tokens v = Tokens::of(problem.v);
  Tokens grad_output = Tokens::of(grad_output_);
  Tokens output = grad_output.zeros();
  Tokens dq = q.zeros();
  Tokens dk = k.zeros();
  Tokens dv = v.zeros();
  Values maxima(test_.queries * test_.heads, -std::numeric_limits<double>::infinity());
  Values sums(maxima.size());
  for (const AttentionSegment& segment : test_.segments) {
    for (std::int64_t row = 0; row < segment.queries * test_.heads; ++row) {
      const std::int64_t index = row / test_.heads;
      const std::int64_t query = segment.query_begin + index;
      const std::int64_t head = row % test_.heads;
      const std::int64_t key_head = head / (test_.heads / test_.key_heads);
      double& maximum = maxima[query * test_.heads + head];
      double& sum = sums[query * test_.heads + head];
      std::vector<std::pair<std::int64_t, double>> seen;
      for (std::int64_t column = 0; column < segment.keys; ++column) {
        const std::int64_t key = segment.key_begin + column;
        if (column - index < segment.lowest || column - index > segment.highest) continue;
        if (test_.masked && mask_[(head * test_.queries + query) * test_.keys + key] == 0) continue;
        seen.emplace_back(key, test_.scale * dot(q.row(query, head), k.row(key, key_head)));
        maximum = std::max(maximum, seen.back().second);
      }
      for (auto& [key, weight] : seen) sum += weight = std::exp(weight - maximum);
      for (auto& [key, weight] : seen) add(output.row(query, head), weight /= sum, v.row(key, key_head));
      const std::span<double> incoming = grad_output.row(query, head);
      const double mean = dot(incoming, output.row(query, head));
      for (const auto& [key, weight] : seen) {
        const double grad_score = test_.scale * weight * (dot(incoming, v.row(key, key_head)) - mean);
        add(dq.row(query, head), grad_score, k.row(key, key_head));
        add(dk.row(key, key_head), grad_score, q.row(query, head));
        add(dv.row(key, key_head), weight, incoming);
      }
    }
  }
  return {{"output", output.values}, {"row_max", maxima}, {"row_sum", sums},
          {"dq", dq.values},         {"dk", dk.values},   {"dv", dv.values}};
}

TensorView Scene::output(const std::string& name, DType dtype, const Shape& shape) {
  outputs_.erase(name);
  return outputs_.try_emplace(name, host_, dtype, shape, test_.layout).first->second.view();
}

AttentionResult Scene::take_result(const std::string& prefix, DType dtype) {
  return {output(prefix + "output", dtype, {test_.queries, test_.heads, test_.value_dim}),
          output(prefix + "row_max", DType::float32, {test_.queries, test_.heads}),
          output(prefix + "row_sum", DType::float32, {test_.queries, test_.heads})};
}

AttentionBackwardParams Scene::take_backward(const AttentionResult& result, DType dtype) {
  return {.problem = problem,
          .result = result,
          .grad_output = grad_output_,
          .grad_q = output("dq", dtype, {test_.queries, test_.heads, test_.key_dim}),
          .grad_k = output("dk", dtype, {test_.keys, test_.key_heads, test_.key_dim}),
          .grad_v = output("dv", dtype, {test_.keys, test_.key_heads, test_.value_dim}),
          .deterministic = test_.deterministic};
}

Named Scene::collect() {
  Named results;
  for (const auto& [name, tensor] : outputs_) results[name] = tensor.read();
  return results;
}

Named Scene::whole(const AttentionKernels& kernels) {
  const AttentionResult result = take_result("", test_.dtype);
  run_guarded(kernels, AttentionForwardParams{problem, result});
  run_guarded(kernels, take_backward(result, test_.dtype));
  return collect();
}

Named Scene::in_parts(const AttentionKernels& kernels, const std::vector<Segments>& parts) {
  const AttentionResult result = take_result("", DType::float32);
  for (const Segments& part : parts) {
    const bool is_first = &part == &parts.front();
    AttentionForwardParams forward{problem, is_first ? result : take_result("partial ", DType::float32)};
    forward.problem.segments = part;
    run_guarded(kernels, forward);
    if (!is_first) kernels.run(AttentionMerge{result, forward.result, result}, {});
  }
  AttentionBackwardParams backward = take_backward(result, DType::float32);
  for (const Segments& part : parts) {
    backward.problem.segments = part;
    run_guarded(kernels, backward);
    backward.accumulate_queries = backward.accumulate_keys = true;
  }
  return collect();
}

}  // namespace deltarelay::testing
