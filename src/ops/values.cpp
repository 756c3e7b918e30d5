#include "ops/values.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "interface/sequences.h"
#include "ops/documents.h"

namespace deltarelay {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Bounds {
  float low;
  float high;
};

/// The tokens of each row that are not padding.
std::int64_t used_tokens(const Checker& check, Argument tokens, const DeltaRuleInputs& inputs) {
  const Documents documents = checked_documents(check, tokens, inputs.cu_seqlens, {}, inputs.context);
  if (documents.cu_seqlens.present()) return integer_at(documents.cu_seqlens, documents.count);
  const std::int64_t row = tokens.view.shape[1];
  return documents.host_boundaries.empty() ? row : std::min(row, documents.host_boundaries.back());
}

void check_within(const Checker& check, Argument argument, const DeltaRuleInputs& inputs, Bounds allowed,
                  const char* cause) {
  const auto& [name, view] = argument;
  check.dims(argument, 3, "[B, T, n]");
  check.dtype(argument, DType::float32);
  if (view.device.type != DeviceType::cpu) check.fail(name, " must be on cpu, got ", view.device);
  const std::int64_t tokens = used_tokens(check, argument, inputs);
  Bounds found{kInfinity, -kInfinity};
  for (std::int64_t row = 0; row < view.shape[0]; ++row) {
    for (std::int64_t token = 0; token < tokens; ++token) {
      for (std::int64_t index = 0; index < view.shape[2]; ++index) {
        const std::int64_t offset = row * view.strides[0] + token * view.strides[1] + index * view.strides[2];
        const float value = static_cast<const float*>(view.data)[offset];
        if (std::isnan(value)) check.fail(name, " must hold numbers, got NaN at token ", token, " of row ", row);
        found = {std::min(found.low, value), std::max(found.high, value)};
      }
    }
  }
  if (found.low < allowed.low || found.high > allowed.high) {
    check.fail(name, " must lie in [", allowed.low, ", ", allowed.high, "], got values from ", found.low, " to ",
               found.high, "; perhaps ", cause);
  }
}

}  // namespace

void check_values(const char* op, const DeltaRuleInputs& inputs) {
  const Checker check(op);
  constexpr Bounds kAnything{-kInfinity, kInfinity};
  check_within(check, {"g", inputs.g}, inputs, inputs.options.use_gate_in_kernel ? kAnything : Bounds{-kInfinity, 0},
               "the decay itself was passed instead of its log");
  check_within(check, {"beta", inputs.beta}, inputs,
               inputs.options.use_beta_sigmoid_in_kernel ? kAnything : Bounds{0, 2},
               "it has not been through its sigmoid");
}

}  // namespace deltarelay
