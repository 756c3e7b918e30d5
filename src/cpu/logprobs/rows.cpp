// Compiled once for each instruction set, which DELTARELAY_TARGET and DELTARELAY_LANES name.
#include "cpu/logprobs/rows.h"

#include <limits>

#include "cpu/simd/functions.h"
#include "cpu/simd/strided.h"

namespace deltarelay::cpu::logprobs::DELTARELAY_TARGET {
namespace {

using namespace cpu::DELTARELAY_TARGET;

constexpr float kNothing = -std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();
/// A piece is read twice, the second time from the first-level cache. The pieces' sums add up in float64.
constexpr int kPiece = 64 * kLanes;

float forward(StridedRow logits, std::int64_t target, Logsumexp& logsumexp) {
  float result = 0;
  with_type_of(logits, [&]<class Element>(Element) {
    float maximum = kLowest;  // Finite, so that it can be taken from -inf.
    double total = 0;
    for (std::int64_t begin = 0; begin < logits.size; begin += kPiece) {
      const std::int64_t end = begin + clamp_to(logits.size - begin, kPiece);
      const float before = maximum;
      Vector peaks = splat(maximum);
      for (std::int64_t at = begin; at < end; at += kLanes) {
        const Vector value = load_columns<Element>(logits, at, kNothing);
        peaks = value > peaks ? value : peaks;
      }
      for (int lane = 0; lane < kLanes; ++lane) maximum = peaks[lane] > maximum ? peaks[lane] : maximum;
      if (maximum > before) total *= __builtin_exp(double{before} - maximum);
      Vector sums{};
      for (std::int64_t at = begin; at < end; at += kLanes) {
        sums += exponential(load_columns<Element>(logits, at, kNothing) - maximum);
      }
      total += sum_lanes(sums);
    }
    logsumexp = {maximum, static_cast<float>(__builtin_log(total))};
    result = load_columns<Element>(logits, target)[0] - maximum - logsumexp.rest;
  });
  return result;
}

void backward(StridedRow logits, std::int64_t target, Logsumexp logsumexp, float grad, StridedRow grad_logits) {
  with_type_of(logits, [&]<class Element>(Element) {
    for (std::int64_t at = 0; at < logits.size; at += kLanes) {
      Vector gradient{};
      if (target >= 0) {
        Vector onehot{};
        if (target >= at && target < at + kLanes) [[unlikely]]
          onehot[target - at] = 1;
        const Vector logprobs = load_columns<Element>(logits, at) - logsumexp.maximum - logsumexp.rest;
        gradient = (onehot - exponential(logprobs)) * grad;
      }
      store_columns<Element>(grad_logits, at, gradient);
    }
  });
}

}  // namespace

extern constinit const RowKernels kKernels = {.forward = forward, .backward = backward};

}  // namespace deltarelay::cpu::logprobs::DELTARELAY_TARGET
