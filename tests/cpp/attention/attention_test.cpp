#include <gtest/gtest.h>

#include <cmath>
#include <sstream>

#include "cpu/attention/kernels.h"
#include "scene.h"
#include "support/error_limits.h"
#include "support/errors.h"

#ifdef DELTARELAY_EMULATED
#include "cuda/attention/kernels.h"
#include "machine.h"
#endif

namespace deltarelay::cpu::attention::sixteen_lanes {
extern const TargetKernels kKernels;
}

namespace deltarelay::testing {
namespace {

struct Subject {
  std::string name;
  const AttentionKernels* kernels;

  friend std::ostream& operator<<(std::ostream& stream, const Subject& subject) { return stream << subject.name; }
};

double limit_of(const std::string& name, DType dtype) {
  if (dtype == DType::float32 || name.starts_with("row")) return kFloat32Limit;
  const Limits limits = sixteen_bit_limits(Regime::typical);
  return name == "output" ? limits.result : limits.gradient;
}

/// A failure shows the error of every result.
::testing::AssertionResult matches(Named got, Named want, DType dtype) {
  Values& maxima = want.at("row_max");
  for (std::size_t index = 0; index < maxima.size(); ++index) {
    if (std::isinf(maxima[index]) && got.at("row_max")[index] == maxima[index])
      got["row_max"][index] = maxima[index] = 0;
  }
  bool within = true;
  std::ostringstream errors;
  for (const auto& [name, values] : want) {
    const double error = relative_error(got.at(name), values);
    within = within && error <= limit_of(name, dtype);
    errors << name << ' ' << error << "  ";
  }
  return (within ? ::testing::AssertionSuccess() : ::testing::AssertionFailure()) << errors.str();
}

/// Documents with padding after them.
AttentionCase packed(const Shape& queries, const Shape& keys, AttentionWindow window) {
  AttentionCase test;
  for (std::size_t index = 0; index < queries.size(); ++index) {
    test.segments.push_back(window.document(test.queries, queries[index], test.keys, keys[index]));
    test.queries += queries[index];
    test.keys += keys[index];
  }
  test.queries += 3;
  test.keys += 5;
  return test;
}

constexpr AttentionWindow kCausal{.highest = 0};

class AttentionTest : public ::testing::TestWithParam<Subject> {
 protected:
  static const AttentionKernels& kernels() { return *GetParam().kernels; }

  static ::testing::AssertionResult is_right(const AttentionCase& test) {
    Scene scene(test);
    return matches(scene.whole(kernels()), scene.expected(), test.dtype);
  }
};

TEST_P(AttentionTest, BandsOnPackedDocuments) {
  for (const AttentionWindow window : std::initializer_list<AttentionWindow>{
           {}, kCausal, {.highest = 0, .bottom_right = false}, {-70, 9}, {3, 140, false}, {-200, -66}, {3, 2}}) {
    AttentionCase test = packed({0, 1, 140, 7, 64}, {4, 66, 270, 0, 30}, window);
    test.heads = 1;
    EXPECT_TRUE(is_right(test)) << "band " << window.lowest << " to " << window.highest;
  }
}

TEST_P(AttentionTest, HeadSizes) {
  for (const auto& [key_dim, value_dim] : {std::pair{5, 19}, {128, 128}, {192, 104}, {136, 256}}) {
    AttentionCase test = packed({130, 9}, {260, 9}, kCausal);
    test.key_dim = key_dim;
    test.value_dim = value_dim;
    EXPECT_TRUE(is_right(test)) << key_dim << '/' << value_dim;
  }
}

TEST_P(AttentionTest, OtherTypes) {
  for (const DType dtype : {DType::float32, DType::float16}) {
    AttentionCase test = packed({70}, {135}, kCausal);
    test.dtype = dtype;
    test.key_dim = 72;
    test.value_dim = dtype == DType::float32 ? 136 : 64;
    EXPECT_TRUE(is_right(test));
  }
}

TEST_P(AttentionTest, Float16ScoreGradientsBeyondItsRange) {
  AttentionCase test = packed({70, 9}, {70, 9}, kCausal);
  test.dtype = DType::float16;
  test.scale = 1.0F / 64;
  Scene scene(test);
  Values values = read_values(scene.problem.v);
  for (double& value : values) value = std::clamp(value * 3e4, -6e4, 6e4);
  write_values(scene.problem.v, values);
  EXPECT_TRUE(matches(scene.whole(kernels()), scene.expected(), test.dtype));
}

TEST_P(AttentionTest, MaximaThatKeepGrowing) {
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    AttentionCase test = packed({20}, {520}, {});
    test.dtype = dtype;
    test.heads = 1;
    Scene scene(test);
    // The GPU takes the last keys first.
    Values keys = read_values(scene.problem.k);
    for (std::size_t index = 0; index < keys.size(); ++index) keys[index] *= 4 - static_cast<double>(index) / 64 / 130;
    write_values(scene.problem.k, keys);
    EXPECT_TRUE(matches(scene.whole(kernels()), scene.expected(), test.dtype));
  }
}

TEST_P(AttentionTest, GroupedHeadsInEveryLayout) {
  for (const Layout layout : {Layout::row_gaps, Layout::unaligned, Layout::scattered}) {
    AttentionCase test = packed({20}, {33}, kCausal);
    test.heads = 6;
    test.key_heads = 3;
    test.layout = layout;
    EXPECT_TRUE(is_right(test));
  }
}

TEST_P(AttentionTest, ExplicitMaskAndNegativeScale) {
  AttentionCase test = packed({70, 20}, {100, 3}, {.lowest = -80});
  test.masked = true;
  test.scale = -0.2F;
  EXPECT_TRUE(is_right(test));
}

TEST_P(AttentionTest, NoTokensOnOneSide) {
  EXPECT_TRUE(is_right({.queries = 5}));
  EXPECT_TRUE(is_right({.keys = 5}));
  EXPECT_TRUE(is_right({}));
}

TEST_P(AttentionTest, SlicesOfQueriesAndKeysAddUpToTheWhole) {
  for (const Layout layout : {Layout::contiguous, Layout::unaligned}) {
    AttentionCase test = packed({150, 30}, {170, 30}, {-120, 0});
    test.layout = layout;
    const AttentionSegment& first = test.segments[0];
    Scene scene(test);
    const Named got = scene.in_parts(kernels(), {{first.part(61, 89, 0, 75), first.part(0, 61, 75, 95)},
                                                 {test.segments[1], first.part(61, 89, 75, 95)},
                                                 {},
                                                 {first.part(0, 61, 0, 75)}});
    EXPECT_TRUE(matches(got, scene.expected(), test.dtype));
  }
}

std::vector<Subject> cpu_subjects() {
  static const auto sixteen_lanes = cpu::attention::threaded(cpu::attention::sixteen_lanes::kKernels);
  return {{"portable", &cpu::attention_kernels(cpu::InstructionSet::portable)},
          {"widest", &cpu::attention_kernels(cpu::supported_instruction_sets().back())},
          {"sixteen_lanes", sixteen_lanes.get()}};
}

INSTANTIATE_TEST_SUITE_P(Cpu, AttentionTest, ::testing::ValuesIn(cpu_subjects()), ::testing::PrintToStringParamName());

#ifdef DELTARELAY_EMULATED
std::vector<Subject> emulated_subjects() {
  emulator::set_device(9, 2);
  return {{"general", &cuda::attention_kernels(cuda::KernelFamily::general)},
          {"hopper", &cuda::attention_kernels(cuda::KernelFamily::fastest)}};
}

class DeviceBoundariesTest : public AttentionTest {
 protected:
  /// The kernels get these in place of the case's segments.
  static ::testing::AssertionResult is_right(const AttentionCase& test, Shape queries, std::vector<std::int32_t> keys) {
    Scene scene(test);
    scene.problem.segments = {};
    scene.problem.cu_seqlens_q = TensorView::contiguous(queries.data(), DType::int64, {}, {std::ssize(queries)});
    scene.problem.cu_seqlens_k = TensorView::contiguous(keys.data(), DType::int32, {}, {std::ssize(keys)});
    scene.problem.window = kCausal;
    return matches(scene.whole(kernels()), scene.expected(), test.dtype);
  }
};

TEST_P(DeviceBoundariesTest, GiveTheDocuments) {
  EXPECT_TRUE(is_right(packed({0, 130, 0, 0, 64, 5}, {2, 129, 0, 7, 70, 0}, kCausal), {0, 0, 130, 130, 130, 194, 199},
                       {0, 2, 131, 131, 138, 208, 208}));
  EXPECT_TRUE(is_right({.queries = 3, .keys = 4}, {0}, {0}));
}

TEST_P(DeviceBoundariesTest, AreClampedAndLeaveOnlyPaddingIfTheyDecrease) {
  constexpr std::int64_t kFar = std::int64_t{1} << 40;
  const Segments clamped{kCausal.document(0, 20, 6, 24), kCausal.document(20, 50, 30, 50)};
  EXPECT_TRUE(is_right({70, 80, clamped}, {-kFar, 20, kFar}, {6, 30, 1000}));
  EXPECT_TRUE(is_right({70, 80}, {0, 60, 10, 70}, {0, 20, 40, 80}));
  EXPECT_TRUE(is_right({70, 80}, {0, 20, 40, 70}, {90, 3, -5, 60}));
}

struct OnePassCase {
  int key_dim;
  int value_dim;
  bool deterministic;
  bool is_long;  ///< Whether the documents count as long.

  friend std::ostream& operator<<(std::ostream& stream, const OnePassCase& test) {
    return stream << test.key_dim << '_' << test.value_dim << (test.is_long ? "_long" : "_short")
                  << (test.deterministic ? "_ordered" : "");
  }
};

class OnePassTest : public ::testing::TestWithParam<OnePassCase> {
 protected:
  static AttentionCase sized(AttentionCase test) {
    test.key_dim = GetParam().key_dim;
    test.value_dim = GetParam().value_dim;
    test.deterministic = GetParam().deterministic;
    return test;
  }

  cuda::attention::Choice choice_{.one_pass_reach = 0, .long_reach = GetParam().is_long ? 1 : 1000};
  std::unique_ptr<AttentionKernels> kernels_ = cuda::attention::make_kernels(choice_);
};

TEST_P(OnePassTest, GroupedHeadsOnPackedDocuments) {
  AttentionCase test = sized(packed({150, 0, 20}, {270, 3, 9}, {-140, 0}));
  test.heads = 4;
  test.key_heads = 2;
  Scene scene(test);
  EXPECT_TRUE(matches(scene.whole(*kernels_), scene.expected(), test.dtype));
}

TEST_P(OnePassTest, RowsThatMeetNothing) {
  AttentionCase test = sized(packed({200, 5}, {70, 300}, {-9, 0}));
  test.heads = 3;
  Scene scene(test);
  EXPECT_TRUE(matches(scene.whole(*kernels_), scene.expected(), test.dtype));
}

TEST_P(OnePassTest, SlicesOfTheQueries) {
  choice_.slice_tokens = 64;
  const auto kernels = cuda::attention::make_kernels(choice_);
  AttentionCase test = sized(packed({170, 70}, {170, 70}, kCausal));
  test.heads = GetParam().key_dim < 130 ? 5 : 1;
  Scene scene(test);
  // Boundaries on the device leave the host to launch slices that no document reaches.
  Shape boundaries{0, 170, 240};
  scene.problem.segments = {};
  scene.problem.cu_seqlens_q = TensorView::contiguous(boundaries.data(), DType::int64, {}, {3});
  scene.problem.cu_seqlens_k = scene.problem.cu_seqlens_q;
  scene.problem.window = kCausal;
  EXPECT_TRUE(matches(scene.whole(*kernels), scene.expected(), test.dtype));
}

TEST_P(OnePassTest, OneKeyHeadAtATime) {
  AttentionCase test = sized(packed({70}, {130}, kCausal));
  test.heads = 4;
  test.key_heads = 2;
  test.dtype = DType::float16;
  Scene scene(test);
  choice_.sum_bytes = 0;
  const auto kernels = cuda::attention::make_kernels(choice_);
  EXPECT_TRUE(matches(scene.whole(*kernels), scene.expected(), test.dtype));
}

TEST_P(OnePassTest, Float16InParts) {
  AttentionCase test = sized(packed({150, 20}, {270, 9}, {-170, -30}));
  test.heads = 1;
  test.dtype = DType::float16;
  Scene scene(test);
  const AttentionSegment& first = test.segments[0];
  const Named got =
      scene.in_parts(*kernels_, {{first.part(0, 150, 0, 200)}, {first.part(0, 150, 200, 70), test.segments[1]}});
  EXPECT_TRUE(matches(got, scene.expected(), test.dtype));

  // Its sums show that it ran.
  const TensorView& q = scene.problem.q;
  const AttentionBackwardParams params{scene.problem, {q}, q, q, q, q, false, false, test.deterministic};
  const AttentionKernels& usual = cuda::attention_kernels(cuda::KernelFamily::fastest);
  EXPECT_GT(kernels_->workspace_bytes(params, 1), usual.workspace_bytes(params, 1) + 4 * q.elements());
}

constexpr OnePassCase kOnePassCases[] = {{128, 72, false, true},  {96, 128, true, true},  {128, 128, false, false},
                                         {192, 128, false, true}, {136, 64, true, true},  {192, 104, true, false},
                                         {256, 256, false, true}, {200, 136, true, true}, {72, 256, false, false}};

INSTANTIATE_TEST_SUITE_P(Emulated, OnePassTest, ::testing::ValuesIn(kOnePassCases),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Emulated, AttentionTest, ::testing::ValuesIn(emulated_subjects()),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Emulated, DeviceBoundariesTest, ::testing::ValuesIn(emulated_subjects()),
                         ::testing::PrintToStringParamName());
#endif

}  // namespace
}  // namespace deltarelay::testing
