// Gathering tokens and sharing states are one operation: each rank owns some ranges of one dimension of a whole.
#include <algorithm>
#include <functional>

#include "deltarelay/context.h"
#include "launch/launcher.h"
#include "ops/comparison.h"
#include "ops/documents.h"
#include "parallel/context_state.h"
#include "parallel/messages.h"

namespace deltarelay {
namespace {

struct Assembly {
  Checker check;
  Argument source;
  const parallel::Placement& placement;
  TensorView whole;
  int dim = 0;
  std::vector<std::vector<Range>> owned;  ///< By rank, the ranges of `whole`.
  std::vector<Range> own_in_source;       ///< Where this rank's ranges lie in `source`.

  void operator()(Launcher& launcher) const {
    if (whole.elements() == 0) return;
    std::int64_t longest = 0;
    for (const std::vector<Range>& ranges : owned) longest = std::max(longest, parallel::total_size(ranges));
    const std::int64_t part_elements = whole.elements() / whole.shape[dim] * longest;
    const TensorView contribution = launcher.take(whole.dtype, {part_elements});
    const TensorView gathered = launcher.take(whole.dtype, {std::ssize(owned), part_elements});

    walk(own_in_source, part_of(contribution, longest), source.view,
         [&](const TensorView& part, const TensorView& full) { launcher.copy(part, full); });
    parallel::all_gather(placement, as_bytes(gathered), as_bytes(contribution), launcher);
    for (int rank = 0; rank < std::ssize(owned); ++rank) {
      walk(owned[rank], part_of(gathered.select(0, rank), longest), whole,
           [&](const TensorView& part, const TensorView& full) { launcher.copy(full, part); });
    }
  }

  /// Flat memory in the shape of `whole`, but `length` long in `dim`.
  [[nodiscard]] TensorView part_of(const TensorView& memory, std::int64_t length) const {
    return contiguous_like(resized(whole, dim, length), memory.data);
  }

  /// Pairs each range of `full` with its place in `part`, where the ranges lie back to back.
  template <class Visitor>
  void walk(const std::vector<Range>& ranges, const TensorView& part, const TensorView& full, Visitor visit) const {
    std::int64_t filled = 0;
    for (const Range& range : ranges) {
      visit(part.slice(dim, filled, filled + range.size()), full.slice(dim, range.begin, range.end));
      filled += range.size();
    }
  }
};

const parallel::Placement& placement_of(const Checker& check, const Context* context) {
  if (context == nullptr) check.fail("context must be given, got a null pointer");
  return parallel::ContextState::of(*context).row();
}

Assembly checked(const Gather& call) {
  const Checker check("gather");
  const parallel::Placement& placement = placement_of(check, call.context);
  const Argument local{"local", call.local};
  const Argument whole{"whole", call.whole};
  check.tensor(local);
  if (call.dim < 0 || call.dim >= call.local.dims) {
    check.fail("dim must be a dimension of local, which has shape ", shape_of(call.local), ", got ", call.dim);
  }
  const std::int64_t tokens = placement.shard().tokens();
  if (call.local.shape[call.dim] != tokens) {
    check.fail("local must have the ", tokens, " tokens of rank ", placement.rank, " along dim, got ",
               call.local.shape[call.dim]);
  }
  TensorView expected = call.local;
  expected.shape[call.dim] = placement.layout.tokens;
  check.like(whole, {"the shards together", expected});
  check.writable({whole}, {local});

  Assembly assembly{check, local, placement, call.whole, call.dim, {}, {{placement.shard().copied_tokens, tokens}}};
  for (const parallel::Shard& shard : placement.layout.shards) {
    std::vector<Range>& ranges = assembly.owned.emplace_back(shard.ranges);
    if (shard.copied_tokens > 0) ranges.front().begin += shard.copied_tokens;
  }
  return assembly;
}

Assembly checked(const ShareStates& call) {
  const Checker check("share_states");
  const std::int64_t documents = placement_of(check, call.context).layout.documents;
  const Argument final_state{"final_state", call.final_state};
  const Argument shared{"shared", call.shared};
  check.tensor(final_state);
  const std::int64_t rows = call.final_state.shape[0];
  if (call.final_state.dims == 0 || (documents == 0 ? rows : rows % documents) != 0) {
    check.fail("final_state must have a row for each of the ", documents,
               " documents of each row of the batch, got shape ", shape_of(call.final_state));
  }
  const parallel::Placement& placement =
      checked_placement(check, *call.context, documents == 0 ? 1 : rows / documents, "final_state");
  check.like(shared, final_state);
  check.writable({shared}, {final_state});

  Assembly assembly{check, final_state, placement, call.shared};
  for (const parallel::Shard& shard : placement.layout.shards) {
    std::vector<Range>& rows = assembly.owned.emplace_back();
    for (const parallel::RowRun& run : row_runs(shard, &parallel::Piece::closes)) rows.push_back(run.documents);
  }
  assembly.own_in_source = assembly.owned[placement.rank];
  return assembly;
}

auto agreed_steps(const Assembly& assembly, const Context* context) {
  const auto sign = [&assembly] {
    const TensorView& whole = assembly.whole;
    return Signature{.terms = {{"dim", assembly.dim},
                               {kSizes, fingerprint({static_cast<int>(whole.dtype), fingerprint(shape_of(whole))})}},
                     .results = {whole}};
  };
  return agreed(assembly.check, context, sign, std::cref(assembly));
}

template <class Call>
std::size_t measure(const Call& call, int threads) {
  const Assembly assembly = checked(call);
  return Launcher::workspace_bytes(assembly.check, assembly.source, threads, agreed_steps(assembly, call.context));
}

template <class Call>
void launch(const Call& call, const Execution& execution) {
  const Assembly assembly = checked(call);
  Launcher::launch(assembly.check, assembly.source, execution, agreed_steps(assembly, call.context));
}

}  // namespace

std::size_t workspace_bytes(const Gather& call, int threads) { return measure(call, threads); }
std::size_t workspace_bytes(const ShareStates& call, int threads) { return measure(call, threads); }

void run(const Gather& call, const Execution& execution) { launch(call, execution); }
void run(const ShareStates& call, const Execution& execution) { launch(call, execution); }

}  // namespace deltarelay
