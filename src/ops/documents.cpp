#include "ops/documents.h"

#include <algorithm>
#include <utility>

#include "parallel/context_state.h"

namespace deltarelay {
namespace {

Documents packed_documents(const Checker& check, Argument tokens, Argument cu_seqlens, Argument host_copy) {
  const std::int64_t batch = tokens.view.shape[0];
  if (!cu_seqlens.view.present()) {
    if (host_copy.view.present()) check.fail("cu_seqlens_cpu must come with cu_seqlens, got it alone");
    return {.count = batch, .state_rows = batch};
  }
  check.boundary_tensor(cu_seqlens);
  if (batch != 1) check.fail(tokens.name, " must have a batch size of 1 with cu_seqlens, got ", batch);
  const std::int64_t count = cu_seqlens.view.shape[0] - 1;

  if (host_copy.view.present()) {
    check.shape(host_copy, shape_of(cu_seqlens.view), "[N + 1]");
    static_cast<void>(check.boundaries_within(host_copy, tokens, 1));
  }
  if (cu_seqlens.view.device.type == DeviceType::cpu) {
    std::vector<std::int64_t> boundaries = check.boundaries_within(cu_seqlens, tokens, 1);
    if (tokens.view.device.type != DeviceType::cpu) {
      return {.count = count, .state_rows = count, .host_boundaries = std::move(boundaries)};
    }
  }
  check.same_device(cu_seqlens, tokens);
  return {.count = count, .state_rows = count, .cu_seqlens = cu_seqlens.view};
}

Documents shard_documents(const Checker& check, Argument tokens, const Context& context) {
  const parallel::Placement& row = parallel::ContextState::of(context).row();
  if (tokens.view.shape[1] != row.shard().tokens()) {
    check.fail(tokens.name, " must have shape [B, ", row.shard().tokens(), ", ...], the shard of rank ", row.rank,
               " in cp_context, got ", shape_of(tokens.view));
  }
  const parallel::Placement& placement = checked_placement(check, context, tokens.view.shape[0], tokens.name);
  const parallel::Shard& shard = placement.shard();
  return {.batch = 1,
          .tokens = shard.tokens(),
          .count = std::ssize(shard.pieces),
          .state_rows = placement.layout.documents,
          .host_boundaries = shard.is_one_document() ? std::vector<std::int64_t>{} : shard.boundaries(),
          .placement = &placement,
          .copied_tokens = shard.copied_tokens};
}

}  // namespace

Documents checked_documents(const Checker& check, Argument tokens, const TensorView& cu_seqlens,
                            const TensorView& cu_seqlens_cpu, const Context* context) {
  check.extent(tokens.name, tokens.view.shape[0], tokens.view.shape[1], 1);
  if (context != nullptr) return shard_documents(check, tokens, *context);
  Documents documents = packed_documents(check, tokens, {"cu_seqlens", cu_seqlens}, {"cu_seqlens_cpu", cu_seqlens_cpu});
  documents.batch = tokens.view.shape[0];
  documents.tokens = tokens.view.shape[1];
  return documents;
}

const parallel::Placement& checked_placement(const Checker& check, const Context& context, std::int64_t batch,
                                             const char* name) {
  const parallel::ContextState& state = parallel::ContextState::of(context);
  const parallel::Layout& row = state.row().layout;
  const auto is_padded = [](const parallel::Shard& shard) { return shard.document_tokens() < shard.tokens(); };
  if (batch != 1 && (context.options().num_decodes > 0 || std::ranges::any_of(row.shards, is_padded))) {
    check.fail(name, " must have a batch size of 1 where the context has padding or decodes, got ", batch);
  }
  check.extent("cp_context", batch, context.tokens(), row.documents);
  return state.batch(batch);
}

}  // namespace deltarelay
