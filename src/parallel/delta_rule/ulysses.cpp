#include "parallel/delta_rule/ulysses.h"

#include <array>
#include <utility>
#include <vector>

#include "core/arena.h"
#include "parallel/delta_rule/executor.h"
#include "parallel/messages.h"
#include "parallel/state_rows.h"

namespace deltarelay::parallel {
namespace {

constexpr std::array kTokenInputs{&DeltaRuleProblem::q, &DeltaRuleProblem::k, &DeltaRuleProblem::v,
                                  &DeltaRuleProblem::g, &DeltaRuleProblem::beta};

/// This rank's share of the dimension that counts heads.
TensorView heads_of(const TensorView& view, int dim, int member, int degree) {
  const std::int64_t heads = view.shape[dim] / degree;
  return view.slice(dim, member * heads, (member + 1) * heads);
}

/// A tensor with the group's tokens and this rank's heads, as a model for new memory.
TensorView traded_like(const TensorView& tokens, const HeadSplit& split) {
  return resized(resized(tokens, 1, split.across_groups.shard().tokens()), 2, tokens.shape[2] / split.degree);
}

/// The problem after the trade, with its token inputs in `arena`.
DeltaRuleProblem traded_problem(const Placement& placement, DeltaRuleProblem problem, Arena& arena) {
  const HeadSplit& split = *placement.head_split;
  const Shard& shard = split.across_groups.shard();
  problem.tokens = shard.tokens();
  problem.documents = std::ssize(shard.pieces);
  problem.key_heads /= split.degree;
  problem.value_heads /= split.degree;
  for (const auto input : kTokenInputs) {
    problem.*input = arena.take_like(traded_like(problem.*input, split));
  }
  for (TensorView* view : {&problem.a_log, &problem.dt_bias}) {
    *view = heads_of(*view, 0, placement.rank % split.degree, split.degree);
  }
  problem.cu_seqlens = shard.is_one_document()
                           ? TensorView{}
                           : TensorView::contiguous(nullptr, DType::int64, problem.k.device, {problem.documents + 1});
  return problem;
}

/// Collects the all-to-all of several tensors, and runs it in one or two exchanges. An outer tensor has this rank's
/// tokens, or rows of states, and all heads. An inner one has the group's, and this rank's heads.
class Trade {
 public:
  enum Way : std::uint8_t { inwards, outwards };

  Trade(const Placement& placement, Way way, Launcher& launcher)
      : placement_(placement),
        split_(*placement.head_split),
        member_(placement.rank % split_.degree),
        first_rank_(placement.rank - member_),
        way_(way),
        launcher_(launcher) {}

  void tokens(const TensorView& outer, const TensorView& inner) {
    const std::int64_t used = placement_.shard().document_tokens();
    if (way_ == outwards) launcher_.zero(outer.slice(1, used, outer.shape[1]));
    add(outer, inner, 1, {{0, used}}, split_.moves);
  }

  /// A row belongs to the rank whose piece has `flag` set.
  void states(const TensorView& outer, const TensorView& inner, bool Piece::*flag) {
    if (!outer.present()) return;
    if (way_ == outwards) zero_other_rows(row_runs(placement_.shard(), flag), outer, launcher_);
    std::vector<Range> own;
    std::vector<std::vector<Move>> moves(split_.degree);
    for (int member = 0; member < split_.degree; ++member) {
      for (const RowRun& run : row_runs(placement_.layout.shards[first_rank_ + member], flag)) {
        moves[member].push_back({run.documents, run.documents.begin});
        if (member == member_) own.push_back(run.documents);
      }
    }
    add(outer, inner, 0, own, moves);
  }

  /// Sends what has been collected. It travels while the next tensors are packed, and is unpacked while those travel.
  void send() {
    if (finish_) finish_();
    finish_ = start_exchange(placement_, std::exchange(sends_, {}), std::exchange(receives_, {}), launcher_);
    unpack(std::exchange(travelling_, std::exchange(unpacking_, {})));
  }

  void run() {
    send();
    finish_();
    unpack(travelling_);
  }

 private:
  using Copies = std::vector<std::pair<TensorView, TensorView>>;

  void unpack(const Copies& copies) const {
    for (const auto& [destination, source] : copies) launcher_.copy(destination, source);
  }

  /// The heads follow `dim`.
  void add(const TensorView& outer, const TensorView& inner, int dim, const std::vector<Range>& own,
           const std::vector<std::vector<Move>>& moves) {
    for (int member = 0; member < split_.degree; ++member) {
      const TensorView heads = heads_of(outer, dim + 1, member, split_.degree);
      std::vector<Range> theirs;
      for (const Move& move : moves[member]) {
        theirs.push_back({move.destination, move.destination + move.source.size()});
        if (member != member_) continue;
        const TensorView outside = heads.slice(dim, move.source.begin, move.source.end);
        const TensorView inside = inner.slice(dim, theirs.back().begin, theirs.back().end);
        launcher_.copy(way_ == inwards ? inside : outside, way_ == inwards ? outside : inside);
      }
      if (member == member_) continue;
      add_message(member, heads, dim, own, way_ == inwards);
      add_message(member, inner, dim, theirs, way_ == outwards);
    }
  }

  void add_message(int member, const TensorView& tensor, int dim, const std::vector<Range>& ranges, bool sent) {
    const TensorView packed = launcher_.take_like(resized(tensor, dim, total_size(ranges)));
    (sent ? sends_ : receives_).push_back({first_rank_ + member, as_bytes(packed)});
    std::int64_t filled = 0;
    for (const Range& range : ranges) {
      const TensorView part = packed.slice(dim, filled, filled + range.size());
      if (sent) {
        launcher_.copy(part, tensor.slice(dim, range.begin, range.end));
      } else {
        unpacking_.emplace_back(tensor.slice(dim, range.begin, range.end), part);
      }
      filled += range.size();
    }
  }

  const Placement& placement_;
  const HeadSplit& split_;
  int member_;
  int first_rank_;
  Way way_;
  Launcher& launcher_;
  std::vector<Message> sends_;
  std::vector<Message> receives_;
  Copies unpacking_;
  Copies travelling_;
  Communicator::Finish finish_;
};

/// Points the parameters at the traded inputs, which lie at the start of the saved memory if there is any.
template <class Params>
void place_inputs(const Placement& placement, Params& params, Launcher& launcher) {
  if (params.saved.data == nullptr) {
    params.problem = traded_problem(placement, params.problem, launcher.arena());
  } else {
    Arena saved(params.saved);
    params.problem = traded_problem(placement, params.problem, saved);
    params.saved = saved.rest();
  }
  if (params.problem.cu_seqlens.present()) {
    params.problem.cu_seqlens = launcher.upload(placement.head_split->across_groups.shard().boundaries());
  }
}

StateRows take_states(const StateRows& outer, int degree, Launcher& launcher) {
  if (!outer.rows.present()) return {};
  return {launcher.take_like(resized(outer.rows, 1, outer.rows.shape[1] / degree))};
}

}  // namespace

std::size_t saved_bytes_with_split_heads(const Placement& placement, const DeltaRuleProblem& problem,
                                         const DeltaRuleKernels& kernels) {
  Arena inputs;
  const DeltaRuleProblem traded = traded_problem(placement, problem, inputs);
  return inputs.bytes() + saved_slot_bytes(placement.head_split->across_groups, traded) + kernels.saved_bytes(traded);
}

void execute_with_split_heads(const Placement& placement, const DeltaRuleForwardParams& params, Launcher& launcher) {
  const HeadSplit& split = *placement.head_split;
  DeltaRuleForwardParams inner = params;
  place_inputs(placement, inner, launcher);
  inner.output = launcher.take_like(inner.problem.v);
  inner.initial_state = take_states(params.initial_state, split.degree, launcher);
  inner.final_state = take_states(params.final_state, split.degree, launcher);

  Trade inputs(placement, Trade::inwards, launcher);
  for (const auto input : kTokenInputs) {
    inputs.tokens(params.problem.*input, inner.problem.*input);
    if (input == &DeltaRuleProblem::k) inputs.send();
  }
  inputs.states(params.initial_state.rows, inner.initial_state.rows, &Piece::opens);
  inputs.run();

  execute(split.across_groups, inner, launcher);

  Trade results(placement, Trade::outwards, launcher);
  results.tokens(params.output, inner.output);
  results.states(params.final_state.rows, inner.final_state.rows, &Piece::closes);
  results.run();
}

void execute_with_split_heads(const Placement& placement, const DeltaRuleBackwardParams& params, Launcher& launcher) {
  using Params = DeltaRuleBackwardParams;
  static constexpr std::array kGradients{&Params::grad_q, &Params::grad_k, &Params::grad_v, &Params::grad_g,
                                         &Params::grad_beta};
  const HeadSplit& split = *placement.head_split;
  Params inner = params;
  place_inputs(placement, inner, launcher);
  inner.grad_output = launcher.take_like(inner.problem.v);
  for (const auto gradient : kGradients) inner.*gradient = launcher.take_like(traded_like(params.*gradient, split));
  for (const auto states : {&Params::initial_state, &Params::grad_final_state, &Params::grad_initial_state}) {
    inner.*states = take_states(params.*states, split.degree, launcher);
  }
  for (const auto gradient : {&Params::grad_a_log, &Params::grad_dt_bias}) {
    launcher.zero(params.*gradient);
    inner.*gradient = heads_of(params.*gradient, 0, placement.rank % split.degree, split.degree);
  }

  Trade inputs(placement, Trade::inwards, launcher);
  inputs.tokens(params.grad_output, inner.grad_output);
  inputs.states(params.initial_state.rows, inner.initial_state.rows, &Piece::opens);
  inputs.states(params.grad_final_state.rows, inner.grad_final_state.rows, &Piece::closes);
  inputs.run();

  execute(split.across_groups, inner, launcher);

  Trade results(placement, Trade::outwards, launcher);
  for (const auto gradient : kGradients) {
    results.tokens(params.*gradient, inner.*gradient);
    if (gradient == &Params::grad_k) results.send();
  }
  results.states(params.grad_initial_state.rows, inner.grad_initial_state.rows, &Piece::opens);
  results.run();
}

}  // namespace deltarelay::parallel
