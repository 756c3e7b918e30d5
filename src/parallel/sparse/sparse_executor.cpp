#include "parallel/sparse/sparse_executor.h"

#include <functional>
#include <vector>

#include "parallel/conversion.h"
#include "parallel/shipment.h"

namespace deltarelay::parallel {
namespace {

/// As [rows, heads, size], which a shipment takes.
TensorView with_heads(TensorView view) {
  while (view.dims < 3) view = view.unsqueeze(1);
  return view;
}

HeadShares every_head(const TensorView& view) { return {{{0, with_heads(view).shape[1]}}}; }

void for_each_operand(const SparseOperands& operands, const std::function<void(TensorView&)>& visit) {
  for (const auto* views :
       {&operands.query_inputs, &operands.key_inputs, &operands.query_results, &operands.key_results}) {
    for (TensorView* view : *views) visit(*view);
  }
}

/// Turns the operands of a pass from the holder's into those of one launch, and calls `launch`.
class SparseExecutor {
 public:
  SparseExecutor(const Placement& placement, const SparsePlan& plan, Launcher& launcher)
      : placement_(placement), plan_(plan), launcher_(launcher) {}

  void run_in_place(const SparseOperands& operands, const std::function<void()>& launch) const {
    if (plan_.tokens_in_place == 0) return;
    for_each_operand(operands, [&](TensorView& view) { view = view.slice(0, 0, plan_.tokens_in_place); });
    std::span<const SparseSegment> segments = plan_.in_place;
    // Copies of rank 0's decodes have no gradient.
    const std::int64_t skipped = operands.key_results.empty() ? 0 : placement_.shard().copied_tokens;
    while (!segments.empty() && segments.front().query_begin < skipped) segments = segments.subspan(1);
    operands.documents->segments = segments;
    launch();
  }

  void run_as_worker(const SparseOperands& operands, const std::function<void()>& launch) const {
    Shipment there(placement_, launcher_.arena(), launcher_);
    Shipment back(placement_, launcher_.arena(), launcher_);
    const bool keeps_queries = plan_.queries.stays_on(placement_.rank);
    for (TensorView* view : operands.query_inputs) {
      *view = keeps_queries ? own_rows(*view) : fetch(there, plan_.queries, *view);
    }
    for (TensorView* view : operands.key_inputs) *view = fetch(there, plan_.keys, *view);
    for (TensorView* view : operands.query_results) {
      *view = keeps_queries ? own_rows(*view) : give_back(back, plan_.queries, *view, false);
    }
    std::vector<std::pair<TensorView, TensorView>> gradients;
    for (TensorView* view : operands.key_results) {
      const TensorView sum = launcher_.take_like(in_float32(*view));
      launcher_.zero(sum);
      gradients.emplace_back(*view, sum);
      *view = give_back(back, plan_.keys, sum, true);
    }
    operands.documents->segments = plan_.segments;

    there.run();
    launch();
    back.run();
    Conversion convert(launcher_);
    for (const auto& [gradient, sum] : gradients) convert(with_heads(own_rows(gradient)), with_heads(own_rows(sum)));
  }

 private:
  [[nodiscard]] TensorView own_rows(const TensorView& held) const {
    return held.slice(0, plan_.tokens_in_place, held.shape[0]);
  }

  // Each returns the worker's tensor.
  TensorView fetch(Shipment& shipment, const Route& route, const TensorView& held) const {
    if (!held.present()) return {};
    const TensorView working = launcher_.take_like(resized(held, 0, route.working_rows));
    shipment.to_workers(route, every_head(held), with_heads(held), with_heads(working));
    return working;
  }

  TensorView give_back(Shipment& shipment, const Route& route, const TensorView& held, bool add) const {
    if (!held.present()) return {};
    const TensorView working = launcher_.take_like(resized(held, 0, route.working_rows));
    shipment.to_holders(route, every_head(held), with_heads(held), with_heads(working), add);
    return working;
  }

  const Placement& placement_;
  const SparsePlan& plan_;
  Launcher& launcher_;
};

}  // namespace

template <class Params>
void execute_sparse(const ContextState& state, const Params& params, Launcher& launcher) {
  Params part = params;
  const SparseOperands operands = operands_of(part);
  const SparsePlan& plan = state.sparse(operands.reach);
  const SparseExecutor executor(state.row(), plan, launcher);
  const auto launch = [&] { launcher.run(part); };
  executor.run_in_place(operands, launch);
  if (plan.is_all_in_place()) return;

  // Attention's heads are independent, so they take turns in the same memory.
  int rounds = 1;
  if constexpr (requires { params.result; }) rounds = plan.rounds(params.problem.key_heads());
  const Arena unused = launcher.arena();
  for (int round = 0; round < rounds; ++round) {
    launcher.arena() = unused;
    part = params;
    if constexpr (requires { params.result; }) {
      for_each_operand(operands, [&](TensorView& view) {
        const std::int64_t heads = view.shape[1] / rounds;
        if (&view != &part.problem.indices) view = view.slice(1, round * heads, (round + 1) * heads);
      });
    }
    executor.run_as_worker(operands, launch);
  }
}

template void execute_sparse(const ContextState&, const SelectionParams&, Launcher&);
template void execute_sparse(const ContextState&, const SparseForwardParams&, Launcher&);
template void execute_sparse(const ContextState&, const SparseBackwardParams&, Launcher&);
template void execute_sparse(const ContextState&, const IndexerLossForwardParams&, Launcher&);
template void execute_sparse(const ContextState&, const IndexerLossBackwardParams&, Launcher&);

}  // namespace deltarelay::parallel
