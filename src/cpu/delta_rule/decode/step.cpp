// Compiled once for each instruction set, which DELTARELAY_TARGET and DELTARELAY_LANES name.
//
// With S the decayed state, u = beta (v - S^T k) and o = S^T q + (q . k) u, so one pass reads for both.
#include "cpu/delta_rule/decode/step.h"

#include "cpu/delta_rule/gate_curve.h"
#include "cpu/simd/strided.h"
#include "cpu/simd/window.h"

namespace deltarelay::cpu::decode::DELTARELAY_TARGET {
namespace {

using namespace cpu::DELTARELAY_TARGET;

static_assert(kRowMultiple == kTile);

/// A head's channels, padded with zeros to whole tiles.
class Channels {
 public:
  Channels(const Strided& source, int count) : count_(count) {
    const Window window = window_of(source);
    for (int tile = 0; tile < tiles_for(count); ++tile) {
      const Line line = source.data == nullptr ? Line{} : load_line(window.strips(tile, 1));
      convert_line(at_ + tile * kTile, line.at, 1.0F);
    }
  }

  void write(const Strided& destination) const {
    for (int tile = 0; tile < tiles_for(count_); ++tile) {
      Line line;
      convert_line(line.at, at_ + tile * kTile, 1.0F);
      store_line(window_of(destination).strips(tile, 1), line);
    }
  }

  [[nodiscard]] int count() const { return count_; }
  float& operator[](int channel) { return at_[channel]; }
  float operator[](int channel) const { return at_[channel]; }
  [[nodiscard]] Vector vector(int channel) const { return load(at_ + channel); }
  void set(int channel, Vector value) { store(at_ + channel, value); }

 private:
  [[nodiscard]] Window window_of(const Strided& numbers) const {
    return {numbers.data, numbers.dtype, 1, count_, 0, numbers.stride};
  }

  alignas(64) float at_[kMaxHeadDim];
  int count_;
};

float dot(const Channels& a, const Channels& b) {
  Vector sum{};
  for (int at = 0; at < a.count(); at += kLanes) sum = multiply_add(a.vector(at), b.vector(at), sum);
  return sum_lanes(sum);
}

void normalize(Channels& x, const DeltaRuleProblem& problem, float scale) {
  if (problem.normalize_qk) scale /= __builtin_sqrtf(dot(x, x) + kNormEpsilon);
  for (int at = 0; at < x.count(); at += kLanes) x.set(at, x.vector(at) * scale);
}

/// exp(x) - 1. A decay near 1 would round, and its error add up from token to token.
Vector exponential_minus_one(Vector x) {
  constexpr float kTaylor[] = {1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120, 1.0F / 720, 1.0F / 5040};
  return absolute(x) < 0.25F ? multiply_add(polynomial(kTaylor, x), x * x, x) : exponential(x) - 1.0F;
}

/// Each key channel's decay, less 1.
Channels shrinkage_of(const DeltaRuleProblem& problem, const Token& token) {
  const int channels = problem.decay_channels();
  Channels result(token.g, channels);
  const Channels bias(token.dt_bias, channels);
  const GateCurve curve(problem, Channels(token.a_log, 1)[0]);
  for (int at = 0; at < channels; at += kLanes) {
    const Vector x = result.vector(at) + bias.vector(at);
    result.set(at, exponential_minus_one(problem.gate == GateActivation::none ? x : curve.log_decay(x)));
  }
  const Vector shared = splat(result[0]);
  for (int at = 0; !problem.decay_per_channel && at < problem.key_dim; at += kLanes) result.set(at, shared);
  return result;
}

struct Operands {
  Channels q;
  Channels k;
  Channels v;
  Channels shrinkage;
  float beta;
  float overlap = 0;  ///< q . k
};

Vector decayed(const float* state, Vector shrinkage) { return multiply_add(load(state), shrinkage, load(state)); }

void step_with_values_inner(const Operands& x, State before, State after, Channels& output) {
  Channels update = x.v;
  for (int key = 0; key < x.k.count(); ++key) {
    const float* const row = before.data + key * before.row_stride;
    const Vector shrinkage = splat(x.shrinkage[key]);
    const Vector k = splat(x.k[key]);
    const Vector q = splat(x.q[key]);
    for (int at = 0; at < x.v.count(); at += kLanes) {
      const Vector state = decayed(row + at, shrinkage);
      update.set(at, multiply_subtract(state, k, update.vector(at)));
      output.set(at, multiply_add(state, q, output.vector(at)));
    }
  }
  for (int at = 0; at < x.v.count(); at += kLanes) {
    update.set(at, x.beta * update.vector(at));
    output.set(at, multiply_add(update.vector(at), splat(x.overlap), output.vector(at)));
  }
  for (int key = 0; key < x.k.count(); ++key) {
    const float* const from = before.data + key * before.row_stride;
    float* const to = after.data + key * after.row_stride;
    const Vector shrinkage = splat(x.shrinkage[key]);
    const Vector k = splat(x.k[key]);
    for (int at = 0, end = x.v.count(); at < end; at += kLanes) {
      store(to + at, multiply_add(k, update.vector(at), decayed(from + at, shrinkage)));
    }
  }
}

void step_with_keys_inner(const Operands& x, State before, State after, Channels& output) {
  const int keys = x.k.count();
  for (int value = 0; value < x.v.count(); ++value) {
    const float* const from = before.data + value * before.row_stride;
    float* const to = after.data + value * after.row_stride;
    Vector sums[4] = {};
    for (int at = 0; at < keys; at += kLanes) {
      const Vector state = decayed(from + at, x.shrinkage.vector(at));
      sums[0] = multiply_add(state, x.k.vector(at), sums[0]);
      sums[1] = multiply_add(state, x.q.vector(at), sums[1]);
    }
    const Quad read = sum_lanes(sums);
    const float update = x.beta * (x.v[value] - read[0]);
    output[value] = read[1] + x.overlap * update;
    for (int at = 0; at < keys; at += kLanes) {
      store(to + at, multiply_add(x.k.vector(at), splat(update), decayed(from + at, x.shrinkage.vector(at))));
    }
  }
}

void step(const DeltaRuleProblem& problem, const Token& token, bool keys_inner, State before, State after) {
  Operands x{.q = {token.q, problem.key_dim},
             .k = {token.k, problem.key_dim},
             .v = {token.v, problem.value_dim},
             .shrinkage = shrinkage_of(problem, token),
             .beta = Channels(token.beta, 1)[0]};
  if (problem.beta_sigmoid_scale != 0) x.beta = problem.beta_sigmoid_scale * sigmoid(splat(x.beta))[0];
  normalize(x.q, problem, problem.scale);
  normalize(x.k, problem, 1);
  x.overlap = dot(x.q, x.k);

  Channels output({}, problem.value_dim);
  (keys_inner ? step_with_keys_inner : step_with_values_inner)(x, before, after, output);
  output.write(token.output);
}

/// Calls `move(element, row of the slot, row of the state)`.
template <class Move>
DELTARELAY_INLINE void for_each_row(const Slot& slot, State state, int rows, Move move) {
  with_type_of(slot.first_row, [&]<class Element>(Element element) {
    StridedRow row = slot.first_row;
    for (int index = 0; index < rows; ++index) {
      row.data = static_cast<Element*>(slot.first_row.data) + index * slot.row_stride;
      move(element, row, state.data + index * state.row_stride);
    }
  });
}

void widen(State to, const Slot& from, int rows) {
  for_each_row(from, to, rows, [&]<class Element>(Element /*type*/, const StridedRow& row, float* floats) {
    for (int at = 0; at < to.row_stride; at += kLanes) {
      store(floats + at, at < row.size ? load_columns<Element>(row, at) : Vector{});
    }
  });
}

void narrow(const Slot& to, State from, int rows) {
  for_each_row(to, from, rows, []<class Element>(Element /*type*/, const StridedRow& row, const float* floats) {
    for (int at = 0; at < row.size; at += kLanes) store_columns<Element>(row, at, load(floats + at));
  });
}

}  // namespace

extern constinit const StepKernels kKernels = {.step = step, .widen = widen, .narrow = narrow};

}  // namespace deltarelay::cpu::decode::DELTARELAY_TARGET
