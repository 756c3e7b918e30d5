// Random attention inputs in guarded memory, their results by definition, and their results by a back end.
#pragma once

#include <list>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "interface/attention_kernels.h"
#include "support/guarded_tensor.h"

namespace deltarelay::testing {

using Named = std::map<std::string, Values>;
using Segments = std::vector<AttentionSegment>;

struct AttentionCase {
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  /// Rows that none holds are NaN in every input.
  Segments segments;
  std::int64_t heads = 2;
  std::int64_t key_heads = 1;
  std::int64_t key_dim = 64;
  std::int64_t value_dim = 64;
  DType dtype = DType::bfloat16;
  Layout layout = Layout::contiguous;
  float scale = 0.125F;
  bool masked = false;
  bool deterministic = true;
};

class Scene {
 public:
  explicit Scene(const AttentionCase& test);

  AttentionProblem problem;

  /// In float64, one pair at a time.
  [[nodiscard]] Named expected() const;

  /// One forward and one backward of `problem`.
  Named whole(const AttentionKernels& kernels);
  /// A float32 forward and an accumulating backward for each list of segments, with merges in between.
  Named in_parts(const AttentionKernels& kernels, const std::vector<Segments>& parts);

 private:
  TensorView input(std::int64_t tokens, std::int64_t heads, std::int64_t size, bool of_queries);
  TensorView output(const std::string& name, DType dtype, const Shape& shape);
  AttentionResult take_result(const std::string& prefix, DType dtype);
  AttentionBackwardParams take_backward(const AttentionResult& result, DType dtype);
  Named collect();

  AttentionCase test_;
  Backend host_;
  std::mt19937 generator_{1};
  std::list<GuardedTensor> inputs_;
  std::map<std::string, GuardedTensor> outputs_;
  std::vector<std::uint8_t> mask_;
  TensorView grad_output_;
};

}  // namespace deltarelay::testing
