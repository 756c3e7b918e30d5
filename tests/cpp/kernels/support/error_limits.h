// The limits of python/deltarelay/_cli/error_limits.py. tests/python/test_error_limits.py fails where they differ.
#pragma once

#include <map>

#include "support/case.h"

namespace deltarelay::testing {

struct Limits {
  double result;
  double gradient;
  double gate_gradient;
};

inline constexpr double kFloat32Limit = 2e-5;

inline Limits sixteen_bit_limits(Regime regime) {
  static const std::map<Regime, Limits> limits{
      {Regime::typical, {5e-3, 8e-3, 8e-3}},    {Regime::steep, {5e-3, 8e-3, 8e-3}},
      {Regime::persistent, {7e-3, 1e-2, 2e-2}}, {Regime::mixed, {7e-3, 1e-2, 2e-2}},
      {Regime::aligned, {1e-2, 2e-2, 2e-2}},    {Regime::repeated, {3e-2, 7e-2, 7e-2}},
  };
  return limits.at(regime);
}

}  // namespace deltarelay::testing
