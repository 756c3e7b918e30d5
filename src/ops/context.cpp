#include "ops/context.h"

#include <algorithm>
#include <array>

#include "parallel/agreement.h"
#include "parallel/context_state.h"
#include "parallel/options.h"

namespace deltarelay {

Context::Context(const TensorView& cu_seqlens, const std::shared_ptr<Communicator>& communicator,
                 const ContextOptions& options)
    : options_(options) {
  using parallel::fingerprint;
  const Checker check("build_cp_context");
  if (communicator == nullptr) check.fail("communicator must be given, got a null pointer");
  const int rank = communicator->rank();
  const int ranks = communicator->size();
  check.ranks(ranks);
  if (rank < 0 || rank >= ranks) check.fail("communicator must have a rank in [0, ", ranks, "), got ", rank);

  std::vector<std::int64_t> boundaries;
  std::shared_ptr<parallel::ContextState> state;
  try {
    boundaries = check.boundaries({"cu_seqlens", cu_seqlens});
    const parallel::Strategy strategy = parallel::checked_strategy(check, options, ranks);
    state = std::make_shared<parallel::ContextState>(
        communicator, parallel::checked_layout(check, options, boundaries, ranks), strategy);
  } catch (...) {
    parallel::refuse(*communicator);
    throw;
  }
  std::vector<std::int64_t> sizes;
  for (const parallel::Shard& shard : state->row().layout.shards) sizes.push_back(shard.tokens());
  const parallel::Terms terms{
      {"cu_seqlens", fingerprint(boundaries)},    {"layout", fingerprint(options.layout)},
      {"num_decodes", options.num_decodes},       {"shard_sizes", fingerprint(sizes)},
      {"method", fingerprint(options.method)},    {"allgather_group_size", options.allgather_group_size},
      {"ulysses_degree", options.ulysses_degree}, {"attention_method", fingerprint(options.attention_method)},
      {"check_calls", options.check_calls},       {"watch_calls", options.watch_calls}};
  parallel::agree<ValueError>(check, *communicator, terms);
  // After the all-gather: one that went through the GPU has waited for the earlier calls there.
  parallel::throw_earlier_difference(check, *communicator);
  state->fingerprint = fingerprint(terms);
  state_ = state;
  options_.method = parallel::name_of(state_->row().method);
}

std::int64_t Context::tokens() const { return state_->row().layout.tokens; }

const std::vector<Range>& Context::shard() const { return state_->row().shard().ranges; }

std::int64_t Context::copied_tokens() const { return state_->row().shard().copied_tokens; }

void Context::refuse_call() const {
  state_->next_forward = kUnknownTerm;
  if (!options_.check_calls) return;
  ++state_->compared_calls;
  parallel::refuse(*state_->row().communicator);
}

bool differs_from_zigzag_row(const Context& context) {
  if (context.options().layout != "zigzag") return false;
  const std::vector<parallel::Shard>& shards = parallel::ContextState::of(context).row().layout.shards;
  const parallel::Layout row =
      parallel::zigzag_row_layout(std::array{std::int64_t{0}, context.tokens()}, static_cast<int>(shards.size()));
  return !std::ranges::equal(shards, row.shards, {}, &parallel::Shard::ranges, &parallel::Shard::ranges);
}

}  // namespace deltarelay
