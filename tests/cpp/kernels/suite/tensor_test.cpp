// `TensorKernels`.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <utility>

#include "suite/kernel_test.h"

namespace deltarelay::testing {
namespace {

constexpr std::array kLayouts = {Layout::contiguous, Layout::row_gaps, Layout::unaligned, Layout::transposed,
                                 Layout::scattered};

GuardedTensor filled(const Backend& backend, const Shape& shape, Layout layout, double frequency) {
  GuardedTensor tensor(backend, DType::float32, shape, layout);
  Values values(tensor.view().elements());
  for (std::size_t index = 0; index < values.size(); ++index)
    values[index] = std::sin(frequency * double(index * index));
  tensor.write(values);
  return tensor;
}

Values expected_affine(const AffineParams& params) {
  const std::int64_t depth = params.result.shape[2];
  const std::int64_t columns = params.result.shape[3];
  Values result = params.offset.present() ? read_values(params.offset) : Values(params.result.elements());
  if (!params.operand.present()) return result;
  const Values operand = read_values(params.operand);
  const Values matrix = params.matrix.present() ? read_values(params.matrix) : Values();
  for (std::int64_t row = 0; row < std::ssize(result) / columns; ++row) {
    for (std::int64_t inner = 0; inner < depth; ++inner) {
      const double factor = matrix.empty() ? double(inner == row % depth) : matrix[row * depth + inner];
      for (std::int64_t column = 0; column < columns; ++column) {
        result[row * columns + column] += factor * operand[(row / depth * depth + inner) * columns + column];
      }
    }
  }
  return result;
}

/// Far below what TF32 or 16-bit operands would give.
constexpr double kAffineLimit = 1e-6;

TEST_P(KernelTest, AffineInEverySizeAndLayout) {
  const std::vector<std::pair<int, int>> sizes = {{128, 256}, {1, 1}, {33, 70}, {48, 16}, {256, small() ? 20 : 512}};
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    const auto [depth, columns] = sizes[index];
    const Shape shape = {small() && depth > 100 ? 1 : 2, small() && depth > 100 ? 1 : 3, depth, columns};
    const GuardedTensor matrix = filled(backend(), {shape[0], shape[1], depth, depth}, kLayouts[(index + 3) % 5], 1);
    const GuardedTensor operand = filled(backend(), shape, kLayouts[index], 2);
    const GuardedTensor offset = filled(backend(), shape, kLayouts[(index + 1) % 5], 3);
    const GuardedTensor result(backend(), DType::float32, shape, kLayouts[index]);
    const AffineParams params{matrix.view(), operand.view(), offset.view(), result.view()};
    backend().tensor->affine(params, {});
    backend().synchronize();
    EXPECT_LE(relative_error(result.read(), expected_affine(params)), kAffineLimit) << depth << " x " << columns;
  }
}

TEST_P(KernelTest, AffineWithAbsentTermsAndInPlace) {
  const Shape shape = {2, 2, 20, 70};
  const GuardedTensor matrix = filled(backend(), {2, 2, 20, 20}, Layout::contiguous, 1);
  const GuardedTensor operand = filled(backend(), shape, Layout::contiguous, 2);
  for (int present = 0; present < 8; ++present) {
    const bool in_place = (present & 4) != 0;
    const GuardedTensor result =
        in_place ? filled(backend(), shape, Layout::row_gaps, 3) : GuardedTensor(backend(), DType::float32, shape);
    const AffineParams params{.matrix = (present & 1) != 0 ? matrix.view() : TensorView{},
                              .operand = (present & 2) != 0 ? operand.view() : TensorView{},
                              .offset = in_place ? result.view() : TensorView{},
                              .result = result.view()};
    const Values want = expected_affine(params);
    backend().tensor->affine(params, {});
    backend().synchronize();
    EXPECT_LE(relative_error(result.read(), want), kAffineLimit) << "terms " << present;
  }
}

TEST_P(KernelTest, CopyAndZeroInEveryLayout) {
  const std::vector<Shape> shapes = {{}, {7}, {3, 0, 2}, {2, 1, 3, 2, 1, 5}, {3, small() ? 5 : 170, 301}};
  for (const DType dtype : {DType::uint8, DType::bfloat16, DType::float32, DType::int64}) {
    for (const Shape& shape : shapes) {
      for (std::size_t index = 0; index <= kLayouts.size(); ++index) {
        const GuardedTensor source(backend(), dtype, shape, kLayouts[index % 5]);
        const GuardedTensor destination(backend(), dtype, shape, kLayouts[index == 0 ? 0 : (index + 1) % 5]);
        Values values(source.view().elements());
        for (std::size_t element = 0; element < values.size(); ++element) values[element] = double(element % 251 + 1);
        source.write(values);
        backend().tensor->copy(destination.view(), source.view(), {});
        backend().tensor->zero(source.view(), {});
        backend().synchronize();
        EXPECT_EQ(destination.read(), values);
        EXPECT_EQ(source.read(), Values(values.size()));
      }
    }
  }
}

TEST_P(KernelTest, UploadLetsGoOfItsSource) {
  std::vector<std::int64_t> source(1500);
  std::iota(source.begin(), source.end(), 5);
  const Values want(source.begin(), source.end());
  const GuardedTensor destination(backend(), DType::int64, {std::ssize(source)});
  backend().tensor->upload(destination.view(), source.data(), {});
  source.assign(source.size(), 0);
  backend().synchronize();
  EXPECT_EQ(destination.read(), want);
}

TEST_P(KernelTest, AComparisonFindsTheFirstTermAndSpoilsOnlyThen) {
  struct alignas(kFindingsPage) Page {
    std::array<Finding, 2> findings{};
  };
  static Page page;
  Finding& finding = page.findings[1];
  finding.rank = 0;
  const GuardedTensor values(backend(), DType::int64, {4, 4});
  const GuardedTensor differ(backend(), DType::int64, {1});
  const CompareParams compare{values.view(), differ.view(), "op", {"a", "b", "c"}, &finding};
  const auto spoils = [&](const Values& rows) {
    const GuardedTensor result = filled(backend(), {3, 2, 50}, Layout::row_gaps, 1);
    values.write(rows);
    backend().tensor->run(compare, {});
    backend().tensor->run(SpoilParams{differ.view(), {TensorView{}, result.view()}}, {});
    backend().synchronize();
    return std::ranges::count_if(result.read(), [](double x) { return std::isnan(x); });
  };
  EXPECT_EQ(spoils({1, 2, 3, 4, 1, 2, 3, 5, 1, 2, 3, 6, 1, 2, 3, 7}), 0);
  EXPECT_FALSE(is_complete(finding));
  EXPECT_EQ(spoils({1, 2, 3, 0, 1, 2, 9, 0, 1, 9, 3, 0, 1, 8, 3, 0}), 300);
  EXPECT_EQ(spoils({1, 2, 3, 0, 9, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0}), 300);
  EXPECT_STREQ(finding.term, "b");
  EXPECT_EQ(std::int64_t{finding.rank}, 2);
}

}  // namespace
}  // namespace deltarelay::testing
