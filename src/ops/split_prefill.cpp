#include "ops/split_prefill.h"

#include <numeric>

#include "parallel/placement.h"

namespace deltarelay {

SplitSlots::SplitSlots(const Checker& check, Argument tokens, const Documents& documents, const Slots& slots,
                       const Pool& pool)
    : documents_(documents), boundaries_(documents.state_rows + 1) {
  if (slots.checkpoint_every != 0 || slots.checkpoint_indices.present() || slots.checkpoint_offsets.present() ||
      slots.checkpoint_states.present()) {
    check.fail("checkpoints must be absent under a context, got some");
  }
  if (tokens.view.shape[0] != 1) {
    check.fail(tokens.name, " must have a batch size of 1 with a pool and a context, got ", tokens.view.shape[0]);
  }
  for (const parallel::Shard& shard : documents.placement->layout.shards) {
    for (const parallel::Piece& piece : shard.pieces)
      boundaries_[piece.document + 1] |= piece.tokens.size() > 0 ? 1 : 0;
  }
  std::partial_sum(boundaries_.begin(), boundaries_.end(), boundaries_.begin());
  const Documents all{
      .batch = 1,
      .tokens = boundaries_.back(),
      .count = documents.state_rows,
      .cu_seqlens = TensorView::contiguous(boundaries_.data(), DType::int64, {}, {documents.state_rows + 1})};
  sequences_ = checked_slots(check, tokens, all, slots, pool, Phase::prefill).sequences;
}

/// A scatter without states, in which this rank's pieces are the sequences.
void SplitSlots::zero_padding(const TensorView& output, Launcher& launcher) const {
  const parallel::Shard& shard = documents_.placement->shard();
  const TensorView& slots = sequences_.state_indices;
  const TensorView own = launcher.take(slots.dtype, {documents_.count});
  for (std::int64_t begin = 0, end = 0; begin < documents_.count; begin = end) {
    const std::int64_t first = shard.pieces[begin].document;
    while (end < documents_.count && shard.pieces[end].document == first + end - begin) ++end;
    launcher.copy(own.slice(0, begin, end), slots.slice(0, first, first + end - begin));
  }
  const Sequences pieces{.count = documents_.count,
                         .tokens = documents_.tokens,
                         .slots = sequences_.slots,
                         .padding_slot = sequences_.padding_slot,
                         .cu_seqlens = launcher.upload(shard.boundaries()),
                         .state_indices = own};
  launcher.move_states(ScatterParams{.sequences = pieces, .output = output});
}

}  // namespace deltarelay
