// Compiled once for each instruction set, which DELTARELAY_TARGET and DELTARELAY_LANES name.
#include "cpu/norm/rows.h"

#include "cpu/simd/functions.h"
#include "cpu/simd/strided.h"

namespace deltarelay::cpu::norm::DELTARELAY_TARGET {
namespace {

using namespace cpu::DELTARELAY_TARGET;

template <class Element>
DELTARELAY_INLINE float inverse_rms(const StridedRow& x, float eps) {
  Vector squares{};
  for (std::int64_t at = 0; at < x.size; at += kLanes) {
    const Vector value = load_columns<Element>(x, at);
    squares = multiply_add(value, value, squares);
  }
  return 1 / __builtin_sqrtf(sum_lanes(squares) / static_cast<float>(x.size) + eps);
}

void widen(float* destination, const StridedRow& source) {
  with_type_of(source, [&]<class Element>(Element) {
    for (std::int64_t at = 0; at < source.size; at += kLanes)
      store(destination + at, load_columns<Element>(source, at));
  });
}

void forward(const RowInputs& inputs, StridedRow output) {
  with_type_of(output, [&]<class Element>(Element) {
    const auto [x, gate, weight, eps, silu] = inputs;
    const float scale = inverse_rms<Element>(x, eps);
    for (std::int64_t at = 0; at < x.size; at += kLanes) {
      const Vector z = load_columns<Element>(gate, at);
      const Vector activated = silu ? z * sigmoid(z) : sigmoid(z);
      store_columns<Element>(output, at, load_columns<Element>(x, at) * scale * load(weight + at) * activated);
    }
  });
}

/// With n = x * scale: dx = scale * (dn - n * mean(dn * n)).
void backward(const RowInputs& inputs, StridedRow grad_output, StridedRow grad_x, StridedRow grad_gate, float* share) {
  with_type_of(grad_x, [&]<class Element>(Element) {
    const auto [x, gate, weight, eps, silu] = inputs;
    const float scale = inverse_rms<Element>(x, eps);
    // The second pass finds dn here, and computes it again only for a longer row.
    constexpr std::int64_t kKept = 4096;
    float kept[kKept];
    Vector products{};
    for (std::int64_t at = 0; at < x.size; at += kLanes) {
      const Vector normed = load_columns<Element>(x, at) * scale;
      const Vector incoming = load_columns<Element>(grad_output, at);
      const Vector z = load_columns<Element>(gate, at);
      const Vector logistic = sigmoid(z);
      const Vector activated = silu ? z * logistic : logistic;
      const Vector slope = multiply_add(activated, 1.0F - logistic, silu ? logistic : Vector{});
      const Vector grad_normed = incoming * activated * load(weight + at);
      store_columns<Element>(grad_gate, at, incoming * normed * load(weight + at) * slope);
      if (share != nullptr) store(share + at, multiply_add(incoming * activated, normed, load(share + at)));
      if (at < kKept) store(kept + at, grad_normed);
      products = multiply_add(grad_normed, normed, products);
    }
    const Vector mean = splat(sum_lanes(products) / static_cast<float>(x.size));
    for (std::int64_t at = 0; at < x.size; at += kLanes) {
      Vector grad_normed;
      if (at < kKept) {
        grad_normed = load(kept + at);
      } else {
        const Vector z = load_columns<Element>(gate, at);
        grad_normed = load_columns<Element>(grad_output, at) * (silu ? z * sigmoid(z) : sigmoid(z)) * load(weight + at);
      }
      const Vector normed = load_columns<Element>(x, at) * scale;
      store_columns<Element>(grad_x, at, multiply_subtract(normed, mean, grad_normed) * scale);
    }
  });
}

void sum_shares(const StridedRow& sum, const float* shares, std::int64_t count, std::int64_t stride) {
  with_type_of(sum, [&]<class Element>(Element) {
    for (std::int64_t at = 0; at < sum.size; at += kLanes) {
      Vector total{};
      for (std::int64_t share = 0; share < count; ++share) total += load(shares + share * stride + at);
      store_columns<Element>(sum, at, total);
    }
  });
}

}  // namespace

extern constinit const RowKernels kKernels = {
    .widen = widen, .forward = forward, .backward = backward, .sum_shares = sum_shares};

}  // namespace deltarelay::cpu::norm::DELTARELAY_TARGET
