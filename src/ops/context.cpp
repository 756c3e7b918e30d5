#include "deltarelay/context.h"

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
  try {
    boundaries = check.boundaries({"cu_seqlens", cu_seqlens});
    const parallel::Strategy strategy = parallel::checked_strategy(check, options, ranks);
    state_ = std::make_shared<const parallel::ContextState>(
        communicator, parallel::checked_layout(check, options, boundaries, ranks), strategy);
  } catch (...) {
    parallel::refuse(*communicator);
    throw;
  }
  std::vector<std::int64_t> sizes;
  for (const parallel::Shard& shard : state_->row().layout.shards) sizes.push_back(shard.tokens());
  parallel::agree<ValueError>(check, *communicator,
                              {{"cu_seqlens", fingerprint(boundaries)},
                               {"layout", fingerprint(options.layout)},
                               {"num_decodes", static_cast<std::uint64_t>(options.num_decodes)},
                               {"shard_sizes", fingerprint(sizes)},
                               {"method", fingerprint(options.method)},
                               {"allgather_group_size", static_cast<std::uint64_t>(options.allgather_group_size)},
                               {"ulysses_degree", static_cast<std::uint64_t>(options.ulysses_degree)},
                               {"attention_method", fingerprint(options.attention_method)},
                               {"check_calls", options.check_calls ? 1U : 0U}});
  options_.method = parallel::name_of(state_->row().method);
}

std::int64_t Context::tokens() const { return state_->row().layout.tokens; }

const std::vector<Range>& Context::shard() const { return state_->row().shard().ranges; }

std::int64_t Context::copied_tokens() const { return state_->row().shard().copied_tokens; }

void Context::refuse_call() const {
  if (options_.check_calls) parallel::refuse(*state_->row().communicator);
}

}  // namespace deltarelay
