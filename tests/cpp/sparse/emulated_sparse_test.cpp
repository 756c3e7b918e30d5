#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <random>
#include <string>

#include "cpu/sparse/kernels.h"
#include "cuda/sparse/kernels.h"
#include "machine.h"
#include "support/errors.h"
#include "support/guarded_tensor.h"

namespace deltarelay::testing {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

/// Every result by name. Reading one fails if anything around it was written.
using Named = std::map<std::string, Values>;

struct Case {
  DType dtype = DType::bfloat16;
  Layout layout = Layout::contiguous;
  std::int64_t heads = 4;
  std::int64_t key_heads = 2;
  std::int64_t size = 24;
  std::int64_t value_size = 16;
  std::int64_t indexer_heads = 3;
  std::int64_t indexer_size = 16;
  int group_size = 4;
  int best = 3;
  std::int64_t queries = 47;
  std::int64_t keys = 47;
  std::vector<SparseSegment> segments = {{0, 9, 0, 0}, {9, 35, 9, 0}};
  bool on_device = false;  ///< The CUDA kernels get the segments as boundaries.
  bool dense_loss = false;
  double gradient_scale = 1;
  cuda::sparse::Choice choice = {.most_queries = 20, .least_bytes = 0};
};

class Scene {
 public:
  explicit Scene(const Case& test) : test_(test) {
    Values boundaries{0};
    for (const SparseSegment& segment : test.segments)
      boundaries.push_back(static_cast<double>(segment.query_begin + segment.queries));
    boundaries_.write(boundaries);
    // Small whole numbers, so that scores are exact, and many tie.
    for (const GuardedTensor* tensor : {&indexer_q_, &indexer_k_, &weights_}) {
      Values values = tensor->read();
      for (double& value : values) value = std::round(value);
      tensor->write(values);
    }
    Values keys = indexer_k_.read();
    Values padded(keys.size(), kNan);
    for (const SparseSegment& segment : test.segments) {
      for (std::int64_t end = test.group_size; end <= segment.position + segment.queries; end += test.group_size) {
        const std::int64_t first = (segment.key_begin + end - 1) * test.indexer_size;
        std::copy_n(keys.begin() + first, test.indexer_size, padded.begin() + first);
      }
    }
    indexer_k_.write(padded);
  }

  /// Also keeps the indices, for the other passes.
  Named select(bool on_gpu) {
    const GuardedTensor row_max = tensor(DType::float32, {test_.queries});
    const GuardedTensor row_sum = tensor(DType::float32, {test_.queries});
    run(on_gpu, cpu_.selection,
        {indexer(), documents(on_gpu), test_.best, test_.group_size > 1, indices.view(), row_max.view(),
         row_sum.view()});
    return {{"indices", indices.read()}, {"row_max", finite(row_max)}, {"row_sum", row_sum.read()}};
  }

  Named attend(bool on_gpu) {
    const GuardedTensor output = like(grad_output_);
    const AttentionResult result{output.view(), row_max_.view(), row_sum_.view()};
    run(on_gpu, cpu_.forward, {attention(on_gpu), result});
    const GuardedTensor grad_q = like(q_);
    const GuardedTensor grad_k = like(k);
    const GuardedTensor grad_v = like(v);
    run(on_gpu, cpu_.backward,
        {attention(on_gpu), result, grad_output_.view(), grad_q.view(), grad_k.view(), grad_v.view()});
    return {{"output", output.read()}, {"row_max", finite(row_max_)}, {"row_sum", row_sum_.read()},
            {"grad_q", grad_q.read()}, {"grad_k", grad_k.read()},     {"grad_v", grad_v.read()}};
  }

  /// After `attend`.
  Named loss(bool on_gpu) {
    IndexerLossProblem problem{indexer(), attention(on_gpu), row_max_.view(), row_sum_.view()};
    problem.indexer.scale = 1.0F / 32;
    problem.attention.v = {};
    if (test_.dense_loss) problem.attention.indices = {};
    const GuardedTensor loss = like(grad_loss_);
    const GuardedTensor statistics = tensor(DType::float32, {test_.queries, 3});
    run(on_gpu, cpu_.loss_forward, {problem, loss.view(), statistics.view()});
    const GuardedTensor grad_q = like(indexer_q_);
    const GuardedTensor grad_k = tensor(DType::float32, {test_.keys, test_.indexer_size});
    const GuardedTensor grad_weights = like(weights_);
    run(on_gpu, cpu_.loss_backward,
        {problem, statistics.view(), grad_loss_.view(), grad_q.view(), grad_k.view(), grad_weights.view()});
    return {{"loss", loss.read()},
            {"statistics", finite(statistics)},
            {"grad_q", grad_q.read()},
            {"grad_k", grad_k.read()},
            {"grad_weights", grad_weights.read()}};
  }

  void set_boundaries(const Values& values) const { boundaries_.write(values); }

 private:
  [[nodiscard]] GuardedTensor tensor(DType dtype, const Shape& shape) const {
    return {Backend{}, dtype, shape, test_.layout};
  }

  [[nodiscard]] GuardedTensor like(const GuardedTensor& model) const {
    const TensorView& view = model.view();
    return tensor(view.dtype, {view.shape.begin(), view.shape.begin() + view.dims});
  }

  GuardedTensor random(DType dtype, const Shape& shape, double deviation = 1) {
    GuardedTensor result = tensor(dtype, shape);
    Values values(result.view().elements());
    std::ranges::generate(values, [&] { return std::normal_distribution(0.0, deviation)(generator_); });
    result.write(values);
    return result;
  }

  /// With a number that no score has in the place of -inf.
  static Values finite(const GuardedTensor& maxima) {
    Values values = maxima.read();
    std::ranges::replace(values, -std::numeric_limits<double>::infinity(), -1.234);
    return values;
  }

  [[nodiscard]] SparseDocuments documents(bool on_gpu) const {
    if (on_gpu && test_.on_device) return {.group_size = test_.group_size, .cu_seqlens = boundaries_.view()};
    return {.group_size = test_.group_size, .segments = test_.segments};
  }

  [[nodiscard]] IndexerProblem indexer() const {
    return {indexer_q_.view(), indexer_k_.view(), weights_.view(), 0.125F};
  }

  [[nodiscard]] SparseAttentionProblem attention(bool on_gpu) const {
    return {q_.view(),        k.view(), v.view(), indices.view(), 1 / std::sqrt(static_cast<float>(test_.size)),
            documents(on_gpu)};
  }

  template <class Params>
  void run(bool on_gpu, const SparseKernel<Params>* on_cpu, const Params& params) const {
    const cuda::sparse::Kernel<Params> emulated(test_.choice);
    const SparseKernel<Params>& kernel = on_gpu ? emulated : *on_cpu;
    const GuardedBuffer workspace(Backend{}, kernel.workspace_bytes(params, 1));
    kernel.run(params, {.workspace = workspace.buffer(), .threads = 1});
    workspace.check_guards();
  }

  Case test_;
  SparseKernels cpu_ = cpu::sparse_kernels(cpu::InstructionSet::portable);
  std::mt19937 generator_{1};  // NOLINT(cert-msc51-cpp)
  GuardedTensor boundaries_ = tensor(DType::int32, {std::ssize(test_.segments) + 1});
  GuardedTensor indexer_q_ = random(test_.dtype, {test_.queries, test_.indexer_heads, test_.indexer_size});
  GuardedTensor indexer_k_ = random(test_.dtype, {test_.keys, test_.indexer_size});
  GuardedTensor weights_ = random(DType::float32, {test_.queries, test_.indexer_heads}, 2);
  GuardedTensor q_ = random(test_.dtype, {test_.queries, test_.heads, test_.size});
  GuardedTensor grad_output_ =
      random(test_.dtype, {test_.queries, test_.heads, test_.value_size}, test_.gradient_scale);
  GuardedTensor grad_loss_ = random(DType::float32, {test_.queries}, test_.gradient_scale);
  GuardedTensor row_max_ = tensor(DType::float32, {test_.queries, test_.heads});
  GuardedTensor row_sum_ = like(row_max_);

 public:
  GuardedTensor k = random(test_.dtype, {test_.keys, test_.key_heads, test_.size});
  GuardedTensor v = random(test_.dtype, {test_.keys, test_.key_heads, test_.value_size});
  GuardedTensor indices = tensor(DType::int32, {test_.queries, test_.best + (test_.group_size > 1 ? 1 : 0)});
};

void expect_alike(const Named& got, const Named& want, double limit) {
  for (const auto& [name, values] : want) EXPECT_LE(relative_error(got.at(name), values), limit) << name;
}

void expect_selection_like_the_cpu(Scene& scene) {
  const Named got = scene.select(true);
  const Named want = scene.select(false);
  EXPECT_EQ(got.at("indices"), want.at("indices"));
  expect_alike(got, want, 1e-6);
}

void expect_like_the_cpu(const Case& test) {
  emulator::set_device(9, 1);
  const double limit = test.dtype == DType::float32 ? 3e-6 : test.dtype == DType::float16 ? 1e-3 : 6e-3;
  Scene scene(test);
  expect_selection_like_the_cpu(scene);
  const Named attended = scene.attend(true);
  expect_alike(attended, scene.attend(false), limit);
  SCOPED_TRACE("of the loss");
  expect_alike(scene.loss(true), scene.loss(false), limit);
}

TEST(EmulatedSparse, TypesAndLayouts) {
  expect_like_the_cpu({.dtype = DType::float32, .layout = Layout::row_gaps});
  expect_like_the_cpu({.layout = Layout::scattered, .size = 21, .value_size = 70, .indexer_size = 5});
  expect_like_the_cpu({.dtype = DType::float16, .on_device = true, .gradient_scale = 0.01});
}

TEST(EmulatedSparse, TheLargestSizes) {
  const std::vector<SparseSegment> segments{{0, 5, 0, 41}};
  for (const DType dtype : {DType::bfloat16, DType::float32}) {
    expect_like_the_cpu({.dtype = dtype,
                         .heads = 8,
                         .key_heads = 1,
                         .size = 256,
                         .value_size = 256,
                         .indexer_heads = 5,
                         .indexer_size = 256,
                         .best = 9,
                         .queries = 5,
                         .keys = 46,
                         .segments = segments});
  }
}

TEST(EmulatedSparse, HeadsThatFillPartOfATileOrSeveral) {
  expect_like_the_cpu({.heads = 3, .key_heads = 3, .indexer_heads = 1, .group_size = 1, .best = 7});
  expect_like_the_cpu(
      {.heads = 18, .key_heads = 1, .indexer_heads = 17, .group_size = 3, .queries = 6, .segments = {{0, 6, 2, 30}}});
  expect_like_the_cpu(
      {.heads = 3, .key_heads = 1, .group_size = 19, .best = 2, .queries = 9, .keys = 85, .segments = {{0, 9, 5, 71}}});
}

TEST(EmulatedSparse, TheDenseLossInChunksWhoseGroupsStraddleSteps) {
  expect_like_the_cpu({.group_size = 7,
                       .queries = 9,
                       .keys = 420,
                       .segments = {{1, 3, 0, 0}, {4, 2, 3, 200}, {6, 3, 3, 411}},
                       .dense_loss = true});
}

TEST(EmulatedSparse, MoreGroupsThanAWindowAndFewerKeyHeadsAtATime) {
  expect_like_the_cpu({.heads = 1,
                       .key_heads = 1,
                       .size = 8,
                       .value_size = 8,
                       .indexer_heads = 1,
                       .indexer_size = 8,
                       .group_size = 1,
                       .best = 300,
                       .queries = 2,
                       .keys = 16900,
                       .segments = {{0, 2, 0, 16898}}});
  expect_like_the_cpu(
      {.heads = 3, .key_heads = 3, .size = 256, .value_size = 200, .queries = 3, .segments = {{0, 3, 0, 20}}});
}

TEST(EmulatedSparse, BothFamiliesScoreSeveralTilesAndDocuments) {
  emulator::set_device(9, 1);
  for (const auto family : {cuda::KernelFamily::general, cuda::KernelFamily::fastest}) {
    Scene scene({.indexer_heads = 2,
                 .indexer_size = 72,
                 .group_size = 2,
                 .queries = 150,
                 .keys = 700,
                 .segments = {{0, 20, 0, 0}, {20, 130, 21, 450}},
                 .choice = {.family = family}});
    expect_selection_like_the_cpu(scene);
  }
}

TEST(EmulatedSparse, NoQueriesOrNoDocuments) {
  expect_like_the_cpu({.queries = 0, .segments = {}});
  expect_like_the_cpu({.queries = 3, .keys = 0, .segments = {}});
}

TEST(EmulatedSparse, ANanStaysInItsDocument) {
  const Case test;
  Scene scene(test);
  scene.select(false);
  const Named clean = scene.attend(true);
  for (const GuardedTensor* tensor : {&scene.k, &scene.v}) {
    Values values = tensor->read();
    std::fill_n(values.begin(), 9 * std::ssize(values) / test.keys, kNan);
    tensor->write(values);
  }
  for (const auto& [name, values] : scene.attend(true)) {
    const std::int64_t first = 9 * std::ssize(values) / test.keys;
    EXPECT_TRUE(std::equal(values.begin() + first, values.end(), clean.at(name).begin() + first)) << name;
  }
}

TEST(EmulatedSparse, WildIndicesChooseNothingAndBoundariesThatDecreaseMakePadding) {
  Scene scene({.on_device = true});
  Values indices = scene.select(false).at("indices");
  const Named attended = scene.attend(true);
  const Named loss = scene.loss(true);
  int turn = 0;
  for (double& index : indices) index = index >= 0 ? index : std::array{-2e9, 12.0, 2e9}[turn++ % 3];
  scene.indices.write(indices);
  EXPECT_EQ(scene.attend(true), attended);
  EXPECT_EQ(scene.loss(true), loss);

  scene.set_boundaries({0, 2e9, 7});
  EXPECT_EQ(scene.attend(true).at("output"), Values(attended.at("output").size()));
  EXPECT_EQ(scene.select(true).at("indices"), Values(indices.size(), -1));
}

}  // namespace
}  // namespace deltarelay::testing
