#include "parallel/convolution/halo.h"

#include <vector>

#include "parallel/messages.h"
#include "parallel/state_rows.h"
#include "plan/convolution/halo_plan.h"

namespace deltarelay::parallel {
namespace {

/// The states of a rank's pieces lie in memory as [pieces * W, D], so that a column of a state is a row to send.
class Halo {
 public:
  Halo(const Placement& placement, const ConvolutionProblem& problem, Launcher& launcher)
      : placement_(placement),
        plan_(plan_halo(placement.layout, placement.rank, problem.width)),
        pieces_(problem.documents),
        width_(problem.width),
        channels_(problem.channels),
        device_(problem.x.device),
        launcher_(launcher) {}

  [[nodiscard]] const HaloPlan& plan() const { return plan_; }

  /// As [pieces, D, W].
  [[nodiscard]] TensorView states_at(void* memory) const {
    return TensorView::contiguous(memory, DType::float32, device_, {pieces_, width_, channels_}).transpose(1, 2);
  }

  TensorView take_states() { return states_at(take_rows(pieces_ * width_).data); }

  /// Fills `result` with the caller's `global` rows for the pieces with `flag` set, plus the columns that arrive.
  /// `compute(given, own)` writes the states to send from, for pieces that start from the caller's rows alone.
  template <class Compute>
  void relay(const TensorView& result, const TensorView& global, bool Piece::*flag,
             const std::vector<HaloColumn>& outgoing, const std::vector<HaloColumn>& incoming, Compute compute) {
    if (outgoing.empty() && incoming.empty()) return read_rows(placement_.shard(), flag, global, result, launcher_);

    // The given states, then the computed ones, then what arrives.
    const std::int64_t columns = pieces_ * width_;
    const TensorView pool = take_rows(2 * columns + std::ssize(incoming));
    const TensorView given = states_at(pool.data);
    read_rows(placement_.shard(), flag, global, given, launcher_);
    const TensorView packed = take_rows(std::ssize(outgoing));
    if (!outgoing.empty()) {
      compute(given, states_at(pool.slice(0, columns, 2 * columns).data));
      std::vector<std::vector<std::int64_t>> terms;
      terms.reserve(outgoing.size());
      for (const HaloColumn& each : outgoing) terms.push_back({columns + each.column});
      sum_rows(packed.data, pool, terms);
    }
    exchange(placement_, messages(outgoing, packed), messages(incoming, pool.slice(0, 2 * columns, pool.shape[0])),
             launcher_);

    std::vector<std::vector<std::int64_t>> terms(columns);
    for (std::int64_t column = 0; column < columns; ++column) terms[column].push_back(column);
    for (std::int64_t index = 0; index < std::ssize(incoming); ++index) {
      terms[incoming[index].column].push_back(2 * columns + index);
    }
    sum_rows(result.data, pool, terms);
  }

 private:
  TensorView take_rows(std::int64_t rows) { return launcher_.take(DType::float32, {rows, channels_}); }

  void sum_rows(void* result, const TensorView& source, const std::vector<std::vector<std::int64_t>>& terms) {
    std::vector<std::int64_t> table{std::ssize(terms) + 1};
    for (const std::vector<std::int64_t>& row : terms) table.push_back(table.back() + std::ssize(row));
    for (const std::vector<std::int64_t>& row : terms) table.insert(table.end(), row.begin(), row.end());
    launcher_.sum_rows({source, launcher_.upload(table),
                        TensorView::contiguous(result, DType::float32, device_, {std::ssize(terms), channels_})});
  }

  /// One message for each peer.
  static std::vector<Message> messages(const std::vector<HaloColumn>& columns, const TensorView& rows) {
    std::vector<Message> result;
    std::int64_t begin = 0;
    for (std::int64_t end = 1; end <= std::ssize(columns); ++end) {
      if (end < std::ssize(columns) && columns[end].peer == columns[begin].peer) continue;
      result.push_back({columns[begin].peer, as_bytes(rows.slice(0, begin, end))});
      begin = end;
    }
    return result;
  }

  const Placement& placement_;
  HaloPlan plan_;
  std::int64_t pieces_;
  std::int64_t width_;
  std::int64_t channels_;
  Device device_;
  Launcher& launcher_;
};

/// Runs the kernels. `ending` is their output of states, which holds the caller's global rows on entry.
template <class Params>
void run_kernels(const Placement& placement, Params params, TensorView Params::*ending, bool Piece::*flag, Halo& halo,
                 Launcher& launcher) {
  const TensorView global = params.*ending;
  if (global.present()) params.*ending = halo.take_states();
  launcher.run(params);
  if (global.present()) write_rows(placement.shard(), flag, params.*ending, global, launcher);
}

}  // namespace

std::size_t halo_saved_bytes(const Placement& placement, const ConvolutionProblem& problem) {
  return placement.shard().pieces.size() * problem.width * problem.channels * sizeof(float);
}

void execute(const Placement& placement, ConvolutionForwardParams params, Buffer saved, Launcher& launcher) {
  Halo halo(placement, params.problem, launcher);
  const TensorView entries = saved.data == nullptr ? halo.take_states() : halo.states_at(saved.data);
  halo.relay(entries, params.problem.initial_state, &Piece::opens, halo.plan().exits, halo.plan().entries,
             [&](const TensorView& given, const TensorView& exits) {
               ConvolutionForwardParams states{.problem = params.problem, .final_state = exits};
               states.problem.initial_state = given;
               launcher.run(states);
             });
  params.problem.initial_state = entries;
  run_kernels(placement, params, &ConvolutionForwardParams::final_state, &Piece::closes, halo, launcher);
}

void execute(const Placement& placement, ConvolutionBackwardParams params, Buffer saved, Launcher& launcher) {
  Halo halo(placement, params.problem, launcher);
  params.problem.initial_state = halo.states_at(saved.data);
  const TensorView grad_exits = halo.take_states();
  halo.relay(grad_exits, params.grad_final_state, &Piece::closes, halo.plan().entries, halo.plan().exits,
             [&](const TensorView& given, const TensorView& grad_entries) {
               launcher.run(ConvolutionBackwardParams{.problem = params.problem,
                                                      .grad_output = params.grad_output,
                                                      .grad_final_state = given,
                                                      .grad_initial_state = grad_entries});
             });
  params.grad_final_state = grad_exits;
  run_kernels(placement, params, &ConvolutionBackwardParams::grad_initial_state, &Piece::opens, halo, launcher);
}

}  // namespace deltarelay::parallel
