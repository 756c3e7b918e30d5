#include "ops/slot_values.h"

#include <algorithm>
#include <vector>

namespace deltarelay {
namespace {

void check_within(const Checker& check, const char* name, std::int64_t value, std::int64_t low, std::int64_t high,
                  std::int64_t sequence) {
  if (value < low || value > high) {
    check.fail(name, " must lie in [", low, ", ", high, "], got ", value, " for sequence ", sequence);
  }
}

void check_rows(const Checker& check, Argument indices, std::int64_t rows, std::int64_t padding = kNoSlot) {
  const TensorView& view = indices.view;
  for (std::int64_t row = 0; view.present() && row < view.shape[0]; ++row) {
    for (std::int64_t column = 0; column < (view.dims == 2 ? view.shape[1] : 1); ++column) {
      const std::int64_t value = integer_at(view, row, column);
      if (value != padding) check_within(check, indices.name, value, kNoSlot, rows - 1, row);
    }
  }
}

/// The tokens that a rolling window holds after the last W - 2 before them.
std::int64_t window_tokens(const Pool& pool) { return pool.states.view.shape[2] - pool.width + 2; }

void check_drafts(const Checker& check, const Requests& requests, const Sequence& sequence, const TensorView& accepted,
                  const Pool& pool) {
  check_draft_length(check, requests, pool, sequence.length);
  if (accepted.present() && sequence.length > 0) {
    const std::int64_t most = requests.has_drafts() ? requests.sequences.state_indices.shape[1] : window_tokens(pool);
    check_within(check, "num_accepted_tokens", integer_at(accepted, sequence.index), 1, most, sequence.index);
  }
  const TensorView& parents = requests.options.draft_parents;
  for (std::int64_t token = 1; parents.present() && token < sequence.length; ++token) {
    check_within(check, "draft_parents", integer_at(parents, sequence.index, token), 0, token - 1, sequence.index);
  }
}

void check_offsets(const Checker& check, const Requests& requests, const Sequence& sequence) {
  std::int64_t earlier = 0;
  for (std::int64_t stop = 0; stop < requests.stops(sequence); ++stop) {
    const std::int64_t tokens = requests.tokens_before(sequence, stop);
    if (tokens <= sequence.length && requests.stop_row(sequence, stop) == kNoSlot) continue;
    if (tokens < earlier || tokens > sequence.length) {
      check.fail("checkpoint_offsets must rise, and end within the ", sequence.length, " tokens of sequence ",
                 sequence.index, ", got ", tokens, " in column ", stop);
    }
    earlier = tokens;
  }
}

void check_once(const Checker& check, std::vector<std::int64_t> used, const char* names, const char* thing) {
  std::erase(used, kNoSlot);
  std::ranges::sort(used);
  if (const auto twice = std::ranges::adjacent_find(used); twice != used.end()) {
    check.fail(names, " must name each ", thing, " once, got ", thing, " ", *twice, " twice");
  }
}

void check_exclusive(const Checker& check, const Requests& requests) {
  const SlotOptions& options = requests.options;
  const bool apart = options.stop_states.present();
  std::vector<std::int64_t> slots;
  std::vector<std::int64_t> rows;
  for (std::int64_t index = 0; index < requests.sequences.count; ++index) {
    const Sequence sequence = requests[index];
    if (options.drafts > 0) {  // The pool is only read.
      if (requests.stops(sequence) > 0) rows.push_back(requests.stop_row(sequence, 0));
      continue;
    }
    const std::int64_t own = std::ssize(slots);
    slots.push_back(sequence.last_slot);
    for (std::int64_t stop = 0; stop < requests.stops(sequence); ++stop) {
      (apart ? rows : slots).push_back(requests.stop_row(sequence, stop));
    }
    if (std::find(slots.begin() + own, slots.end(), sequence.first_slot) == slots.end()) {
      slots.push_back(sequence.first_slot);
    }
  }
  const bool shared = requests.sequences.stop_indices.present() && !requests.has_drafts() && !apart;
  check_once(check, std::move(slots), shared ? "checkpoint_indices and state_indices" : "state_indices", "slot");
  check_once(check, std::move(rows), options.drafts > 0 ? "draft_indices" : "checkpoint_indices", "row");
}

}  // namespace

void check_draft_length(const Checker& check, const Requests& requests, const Pool& pool, std::int64_t length) {
  const SlotOptions& options = requests.options;
  const TensorView& indices = requests.sequences.state_indices;
  for (const Argument& table : {Argument{"state_indices", indices}, {"draft_parents", options.draft_parents}}) {
    if (table.view.dims == 2 && length > table.view.shape[1]) {
      check.fail(table.name, " must have a column for each of a sequence's ", length, " tokens, got shape ",
                 shape_of(table.view));
    }
  }
  if (options.drafts > 0 && length > options.drafts) {
    check.fail("draft_states must have a state for each of a sequence's ", length, " tokens, got S = ", options.drafts);
  }
  if (options.window_accepted.present() && length > window_tokens(pool)) {
    check.fail(pool.states.name, " must have ", pool.width - 2 + length, " columns for a sequence's ", length,
               " tokens, got shape ", shape_of(pool.states.view));
  }
}

void check_values(const Checker& check, const Requests& requests, const Slots& slots, const Pool& pool) {
  const std::int64_t pool_slots = requests.sequences.slots;
  check_rows(check, {"state_indices", slots.state_indices}, pool_slots, slots.padding_slot);
  check_rows(check, {"draft_indices", slots.draft_indices}, slots.draft_states.shape[0]);
  const bool apart = slots.checkpoint_states.present();
  check_rows(check, {"checkpoint_indices", slots.checkpoint_indices},
             apart ? slots.checkpoint_states.shape[0] : pool_slots, apart ? kNoSlot : slots.padding_slot);
  for (std::int64_t index = 0; index < requests.sequences.count; ++index) {
    const Sequence sequence = requests[index];
    if (sequence.padding) continue;
    check_drafts(check, requests, sequence, slots.num_accepted_tokens, pool);
    if (requests.options.stop_offsets.present()) check_offsets(check, requests, sequence);
  }
  if (slots.state_indices.present()) check_exclusive(check, requests);
}

}  // namespace deltarelay
