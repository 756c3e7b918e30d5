// Compiled once for each instruction set, which DELTARELAY_TARGET and DELTARELAY_LANES name.
#include "cpu/convolution/rows.h"

#include <cstring>

#include "cpu/simd/convert.h"
#include "cpu/simd/functions.h"

namespace deltarelay::cpu::convolution::DELTARELAY_TARGET {
namespace {

using namespace cpu::DELTARELAY_TARGET;

template <class Element>
void widen_from(Row& row, const Element* source, int count) {
  int channel = 0;
  for (; channel + kLanes <= count; channel += kLanes) store(row.at + channel, load(source + channel));
  if (channel == count) return;
  Element last[kLanes] = {};
  std::memcpy(last, source + channel, (count - channel) * sizeof(Element));
  store(row.at + channel, load(last));
}

template <class Element>
void narrow_to(Element* destination, const Row& row, int count) {
  int channel = 0;
  for (; channel + kLanes <= count; channel += kLanes) store(destination + channel, load(row.at + channel));
  if (channel == count) return;
  Element last[kLanes];
  store(last, load(row.at + channel));
  std::memcpy(destination + channel, last, (count - channel) * sizeof(Element));
}

void widen(Row& row, const void* source, DType dtype, int count) {
  with_element_type(dtype, source, [&](const auto* elements) { widen_from(row, elements, count); });
}

void narrow(void* destination, DType dtype, const Row& row, int count) {
  with_element_type(dtype, destination, [&](auto* elements) { narrow_to(elements, row, count); });
}

/// The even (Half = 0) or odd lanes of two vectors.
template <int Half>
struct Unzip {
  static constexpr int source(int lane) { return 2 * lane + Half; }
};

/// Alternates the first (Half = 0) or last halves of two vectors.
template <int Half>
struct Zip {
  static constexpr int source(int lane) { return Half * kLanes / 2 + lane / 2 + lane % 2 * kLanes; }
};

template <class Element>
void widen_quads_from(Row* rows, const Element* source, int count) {
  for (int at = 0; at < count; at += kLanes, source += 4 * kLanes) {
    const Vector in[] = {load(source), load(source + kLanes), load(source + 2 * kLanes), load(source + 3 * kLanes)};
    const Vector even[] = {shuffle<Unzip<0>>(in[0], in[1]), shuffle<Unzip<0>>(in[2], in[3])};
    const Vector odd[] = {shuffle<Unzip<1>>(in[0], in[1]), shuffle<Unzip<1>>(in[2], in[3])};
    store(rows[0].at + at, shuffle<Unzip<0>>(even[0], even[1]));
    store(rows[1].at + at, shuffle<Unzip<0>>(odd[0], odd[1]));
    store(rows[2].at + at, shuffle<Unzip<1>>(even[0], even[1]));
    store(rows[3].at + at, shuffle<Unzip<1>>(odd[0], odd[1]));
  }
}

template <class Element>
void narrow_quads_to(Element* destination, const Row* const* rows, int count) {
  for (int at = 0; at < count; at += kLanes, destination += 4 * kLanes) {
    const Vector in[] = {load(rows[0]->at + at), load(rows[1]->at + at), load(rows[2]->at + at),
                         load(rows[3]->at + at)};
    const Vector even[] = {shuffle<Zip<0>>(in[0], in[2]), shuffle<Zip<1>>(in[0], in[2])};
    const Vector odd[] = {shuffle<Zip<0>>(in[1], in[3]), shuffle<Zip<1>>(in[1], in[3])};
    for (int half = 0; half < 2; ++half) {
      store(destination + 2 * half * kLanes, shuffle<Zip<0>>(even[half], odd[half]));
      store(destination + (2 * half + 1) * kLanes, shuffle<Zip<1>>(even[half], odd[half]));
    }
  }
}

/// Lane i is lane `Pattern::source(i)` of the three vectors, one after another.
template <class Pattern>
struct OfThree {
  struct FirstTwo {
    static constexpr int source(int lane) { return Pattern::source(lane) % (2 * kLanes); }
  };
  struct WithLast {
    static constexpr int source(int lane) {
      return Pattern::source(lane) < 2 * kLanes ? lane : Pattern::source(lane) - kLanes;
    }
  };

  DELTARELAY_INLINE static Vector pick(const Vector (&in)[3]) {
    return shuffle<WithLast>(shuffle<FirstTwo>(in[0], in[1]), in[2]);
  }
};

template <int Column>
struct ColumnOfTriples {
  static constexpr int source(int lane) { return 3 * lane + Column; }
};

template <int Third>
struct TriplesOfColumns {
  static constexpr int source(int lane) { return (Third * kLanes + lane) % 3 * kLanes + (Third * kLanes + lane) / 3; }
};

template <class Element>
void widen_triples_from(Row* rows, const Element* source, int count) {
  for (int at = 0; at < count; at += kLanes, source += 3 * kLanes) {
    const Vector in[] = {load(source), load(source + kLanes), load(source + 2 * kLanes)};
    store(rows[0].at + at, OfThree<ColumnOfTriples<0>>::pick(in));
    store(rows[1].at + at, OfThree<ColumnOfTriples<1>>::pick(in));
    store(rows[2].at + at, OfThree<ColumnOfTriples<2>>::pick(in));
  }
}

template <class Element>
void narrow_triples_to(Element* destination, const Row* const* rows, int count) {
  for (int at = 0; at < count; at += kLanes, destination += 3 * kLanes) {
    const Vector in[] = {load(rows[0]->at + at), load(rows[1]->at + at), load(rows[2]->at + at)};
    store(destination, OfThree<TriplesOfColumns<0>>::pick(in));
    store(destination + kLanes, OfThree<TriplesOfColumns<1>>::pick(in));
    store(destination + 2 * kLanes, OfThree<TriplesOfColumns<2>>::pick(in));
  }
}

void widen_windows(Row* rows, const void* source, DType dtype, int count, int columns) {
  with_element_type(dtype, source, [&](const auto* elements) {
    columns == 3 ? widen_triples_from(rows, elements, count) : widen_quads_from(rows, elements, count);
  });
}

void narrow_windows(void* destination, DType dtype, const Row* const* rows, int count, int columns) {
  with_element_type(dtype, destination, [&](auto* elements) {
    columns == 3 ? narrow_triples_to(elements, rows, count) : narrow_quads_to(elements, rows, count);
  });
}

void weighted_sum(Row& result, const Row& start, const Row* weights, Row* const* rows, int terms, int count) {
  constexpr int kChains = 4;  // Independent sums hide the latency of a multiply-add.
  for (int channel = 0; channel < count; channel += kChains * kLanes) {
    Vector sums[kChains];
    DELTARELAY_UNROLL
    for (int chain = 0; chain < kChains; ++chain) sums[chain] = load(start.at + channel + chain * kLanes);
    for (int term = 0; term < terms; ++term) {
      DELTARELAY_UNROLL
      for (int chain = 0; chain < kChains; ++chain) {
        const int at = channel + chain * kLanes;
        sums[chain] = multiply_add(load(weights[term].at + at), load(rows[term]->at + at), sums[chain]);
      }
    }
    DELTARELAY_UNROLL
    for (int chain = 0; chain < kChains; ++chain) store(result.at + channel + chain * kLanes, sums[chain]);
  }
}

void add(Row& sum, const Row& term, int count) {
  for (int at = 0; at < count; at += kLanes) store(sum.at + at, load(sum.at + at) + load(term.at + at));
}

void add_products(Row* sums, const Row& factor, Row* const* rows, int terms, int count) {
  for (int term = 0; term < terms; ++term) {
    float* const sum = sums[term].at;
    const float* const row = rows[term]->at;
    for (int at = 0; at < count; at += kLanes) {
      store(sum + at, multiply_add(load(factor.at + at), load(row + at), load(sum + at)));
    }
  }
  add(sums[terms], factor, count);
}

void silu(Row& row, int count) {
  for (int at = 0; at < count; at += kLanes) store(row.at + at, load(row.at + at) * sigmoid(load(row.at + at)));
}

void silu_gradient(Row& gradient, const Row& preactivation, int count) {
  for (int at = 0; at < count; at += kLanes) {
    const Vector z = load(preactivation.at + at);
    const Vector gate = sigmoid(z);
    store(gradient.at + at, load(gradient.at + at) * multiply_add(z * gate, 1.0F - gate, gate));
  }
}

}  // namespace

extern constinit const RowKernels kKernels = {
    .widen = widen,
    .narrow = narrow,
    .widen_windows = widen_windows,
    .narrow_windows = narrow_windows,
    .weighted_sum = weighted_sum,
    .add_products = add_products,
    .add = add,
    .silu = silu,
    .silu_gradient = silu_gradient,
};

}  // namespace deltarelay::cpu::convolution::DELTARELAY_TARGET
