#include "ops/slots.h"

#include <algorithm>
#include <vector>

namespace deltarelay {
namespace {

void check_indices(const Checker& check, Argument indices, Argument tokens, std::int64_t count, int dims,
                   const char* symbols) {
  check.dims(indices, dims, symbols);
  const TensorView& view = indices.view;
  if (view.shape[0] != count) {
    check.fail(indices.name, " must have shape ", symbols, " with N = ", count, ", got ", shape_of(view));
  }
  if (view.dtype != DType::int32 && view.dtype != DType::int64) {
    check.fail<TypeError>(indices.name, " must be int32 or int64, got ", view.dtype);
  }
  check.same_device(indices, tokens);
}

void check_range(const Checker& check, Argument indices, std::int64_t low, std::int64_t high) {
  const TensorView& view = indices.view;
  if (!view.present()) return;
  for (std::int64_t row = 0; row < view.shape[0]; ++row) {
    for (std::int64_t column = 0; column < (view.dims == 2 ? view.shape[1] : 1); ++column) {
      const std::int64_t value = integer_at(view, row, column);
      if (value < low || value > high) {
        check.fail(indices.name, " must lie in [", low, ", ", high, "], got ", value, " for sequence ", row);
      }
    }
  }
}

void check_draft_length(const Checker& check, const Sequences& sequences, std::int64_t length) {
  if (sequences.has_drafts() && length > sequences.state_indices.shape[1]) {
    check.fail("state_indices must have a column for each of a sequence's ", length, " tokens, got shape ",
               shape_of(sequences.state_indices));
  }
}

void check_slots_are_exclusive(const Checker& check, const Sequences& sequences) {
  std::vector<std::int64_t> used;
  for (std::int64_t index = 0; index < sequences.count; ++index) {
    const Sequence sequence = sequences[index];
    if (sequence.padding) continue;
    check_draft_length(check, sequences, sequence.length);
    const std::int64_t own = std::ssize(used);
    used.push_back(sequence.last_slot);
    for (std::int64_t stop = 0; stop < sequences.stops(sequence); ++stop) {
      used.push_back(sequences.stop_slot(sequence, stop));
    }
    if (std::find(used.begin() + own, used.end(), sequence.first_slot) == used.end()) {
      used.push_back(sequence.first_slot);
    }
  }
  std::erase(used, kNoSlot);
  std::ranges::sort(used);
  if (const auto twice = std::ranges::adjacent_find(used); twice != used.end()) {
    check.fail(sequences.stop_indices.present() && !sequences.has_drafts() ? "checkpoint_indices and " : "",
               "state_indices must name each slot once, got slot ", *twice, " twice");
  }
}

}  // namespace

Sequences checked_sequences(const Checker& check, Argument tokens, const Documents& documents, const Slots& slots,
                            std::int64_t pool_slots, Phase phase) {
  const Argument states{"state_indices", slots.state_indices};
  const Argument history{"has_initial_state", slots.has_initial_state};
  const Argument accepted{"num_accepted_tokens", slots.num_accepted_tokens};
  const Argument checkpoints{"checkpoint_indices", slots.checkpoint_indices};
  const std::int64_t count = documents.count;
  check.at_most("the pool", pool_slots, limits::kDocuments, "slots");
  Sequences sequences{.count = count,
                      .tokens = documents.tokens,
                      .slots = states.view.present() ? pool_slots : count,
                      .cu_seqlens = documents.cu_seqlens,
                      .state_indices = states.view,
                      .has_initial_state = history.view,
                      .num_accepted_tokens = accepted.view};

  const bool drafts = phase == Phase::decode && sequences.has_drafts();
  if (drafts) {
    check_indices(check, states, tokens, count, 2, "[N, S]");
    if (states.view.shape[1] == 0) check.fail("state_indices must have a column, got shape ", shape_of(states.view));
    if (documents.host_boundaries.empty() && !sequences.packed())
      check_draft_length(check, sequences, documents.tokens);
    sequences.stop_indices = states.view;
  } else if (phase == Phase::prefill || states.view.present()) {
    check_indices(check, states, tokens, count, 1, phase == Phase::decode ? "[N] or [N, S]" : "[N]");
  }
  if (history.view.present()) {
    check.shape(history, {count}, "[N]");
    check.dtype(history, DType::boolean);
    check.same_device(history, tokens);
  }
  if (accepted.view.present()) {
    if (!drafts) check.fail("num_accepted_tokens must come with state_indices [N, S] in decoding, got it without");
    check_indices(check, accepted, tokens, count, 1, "[N]");
  }
  if (checkpoints.view.present() || slots.checkpoint_every != 0) {
    if (phase == Phase::decode)
      check.fail("checkpoint_indices and checkpoint_every must be absent in decoding, got one");
    check_indices(check, checkpoints, tokens, count, 2, "[N, C]");
    if (slots.checkpoint_every < 1) check.fail("checkpoint_every must be at least 1, got ", slots.checkpoint_every);
    if (slots.checkpoint_every <= documents.tokens && checkpoints.view.elements() > 0) {
      sequences.stop_indices = checkpoints.view;
      sequences.stop_every = slots.checkpoint_every;
    }
  }

  if (tokens.view.device.type == DeviceType::cpu && states.view.present()) {
    for (const Argument& indices : {states, checkpoints}) check_range(check, indices, kNoSlot, pool_slots - 1);
    check_range(check, accepted, 1, states.view.shape[1]);
    check_slots_are_exclusive(check, sequences);
  }
  return sequences;
}

}  // namespace deltarelay
