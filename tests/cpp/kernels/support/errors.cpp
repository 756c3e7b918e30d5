#include "support/errors.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <limits>
#include <sstream>

#include "support/error_limits.h"

namespace deltarelay::testing {
namespace {

DType result_type(const Case& test, const std::string& name) {
  if (name == "output" || name == "grad_q" || name == "grad_k" || name == "grad_v") return test.dtype;
  if (name == "grad_g") return test.gate_dtype;
  if (name == "grad_beta") return test.beta_dtype;
  if (name == "grad_a_log" || name == "grad_dt_bias") return test.parameter_dtype;
  return DType::float32;
}

double sixteen_bit_limit(Regime regime, const std::string& name) {
  const Limits limits = sixteen_bit_limits(regime);
  if (name == "grad_g" || name == "grad_a_log" || name == "grad_dt_bias") return limits.gate_gradient;
  return name.starts_with("grad_") || name == "summary_gradient" ? limits.gradient : limits.result;
}

}  // namespace

double relative_error(const Values& got, const Values& want, double floor) {
  const auto is_finite = [](double value) { return std::isfinite(value); };
  if (got.size() != want.size() || !std::ranges::all_of(got, is_finite)) return std::numeric_limits<double>::infinity();
  double difference = 0;
  double size = 0;
  for (std::size_t index = 0; index < got.size(); ++index) {
    difference += (got[index] - want[index]) * (got[index] - want[index]);
    size += want[index] * want[index];
  }
  return std::sqrt(difference) / std::max(std::sqrt(size), floor);
}

Errors compare(const Results& got, const Results& want) {
  Errors errors;
  for (const auto& [name, values] : want) {
    errors[name] = relative_error(got.at(name), values, name == "summary_transition" ? 1 : 1e-30);
  }
  return errors;
}

double error_limit(const Backend& backend, const Case& test, const std::string& name) {
  if (backend.sixteen_bit_operands && test.dtype != DType::float32) return sixteen_bit_limit(test.regime, name);
  // With float32 arithmetic, a 16-bit result is off by one rounding more.
  const DType dtype = result_type(test, name);
  if (dtype == DType::float32) return kFloat32Limit;
  return kFloat32Limit + (dtype == DType::bfloat16 ? 0x1p-8 : 0x1p-11);
}

bool within_limits(const Backend& backend, const Case& test, const Errors& errors) {
  return std::all_of(errors.begin(), errors.end(),
                     [&](const auto& error) { return error.second <= error_limit(backend, test, error.first); });
}

std::string describe(const Backend& backend, const Case& test, const Errors& errors) {
  std::ostringstream text;
  text << backend << ": " << test << std::scientific << std::setprecision(1) << std::left;
  for (const auto& [name, error] : errors) {
    const double limit = error_limit(backend, test, name);
    text << "\n  " << std::setw(20) << name << error << (error <= limit ? "  within " : "  OVER ") << limit;
  }
  return text.str();
}

}  // namespace deltarelay::testing
