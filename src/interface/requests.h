// The sequences of a call together with the options that inference engines add. As in sequences.h, whatever the tensors
// hold, every token, slot and row named here exists, and the functions are constexpr.
#pragma once

#include <cstddef>
#include <cstdint>

#include "interface/sequences.h"

namespace deltarelay {

/// The defaults change nothing.
struct SlotOptions {
  TensorView stop_offsets;  ///< Optional, [N, stops]: the tokens before each checkpoint, or a negative number.
  /// Optional: the stops go here instead of into the pool, whose shape it has but for its rows.
  TensorView stop_states;
  /// With draft tokens in `stop_states`: how many follow each row, and how many elements apart. No slot is written.
  std::int64_t drafts = 0;
  std::int64_t draft_stride = 0;
  TensorView draft_indices;  ///< Optional, [N]: those rows.
  TensorView draft_parents;  ///< Optional, [N, S].
  /// Optional, [N]: the convolution's slots are rolling windows, and so many of their last tokens were accepted.
  TensorView window_accepted;
};

/// One row of `states`, which keeps its dimensions. Absent for `kNoSlot`.
constexpr TensorView state_at(TensorView states, std::int64_t row, std::int64_t shift = 0) {
  if (row == kNoSlot || states.dims < 0) return {};
  states.data = static_cast<std::byte*>(states.data) + (row * states.strides[0] + shift) * element_bytes(states.dtype);
  states.shape[0] = 1;
  return states;
}

struct Requests {
  const Sequences& sequences;
  const SlotOptions& options;

  /// A sequence without tokens that would only rewrite its slot counts as padding.
  [[nodiscard]] constexpr Sequence operator[](std::int64_t index) const {
    Sequence sequence = sequences[index];
    if (sequence.padding || sequences.state_indices.dims < 0) return sequence;
    if (sequence.length == 0 && sequence.first_slot != kNoSlot) {
      sequence.padding = true;
      sequence.first_slot = kNoSlot;
    }
    if (sequence.padding || options.drafts > 0) sequence.last_slot = kNoSlot;
    return sequence;
  }

  [[nodiscard]] constexpr bool has_drafts() const { return options.drafts > 0 || sequences.has_drafts(); }

  [[nodiscard]] constexpr std::int64_t stops(const Sequence& sequence) const {
    if (sequence.padding) return 0;
    if (options.drafts > 0) return clamped(sequence.length, 0, options.drafts);
    return options.stop_offsets.dims < 0 ? sequences.stops(sequence) : options.stop_offsets.shape[1];
  }

  [[nodiscard]] constexpr std::int64_t tokens_before(const Sequence& sequence, std::int64_t stop) const {
    if (options.stop_offsets.dims < 0) return (stop + 1) * sequences.stop_every;
    return integer_at(options.stop_offsets, sequence.index, stop);
  }

  /// Of `stop_states`, or else of the pool; `kNoSlot` for a stop that is skipped.
  [[nodiscard]] constexpr std::int64_t stop_row(const Sequence& sequence, std::int64_t stop) const {
    const std::int64_t tokens = tokens_before(sequence, stop);
    return tokens < 0 || tokens > sequence.length ? kNoSlot : named_row(sequence, stop);
  }

  [[nodiscard]] constexpr TensorView stop_state(const TensorView& pool, const Sequence& sequence,
                                                std::int64_t stop) const {
    return state_at(options.stop_states.dims < 0 ? pool : options.stop_states, stop_row(sequence, stop),
                    stop * options.draft_stride);
  }

  /// In decoding, the row that takes the state after a token: of `stop_states`, or else of the pool.
  [[nodiscard]] constexpr std::int64_t row_after(const Sequence& sequence, std::int64_t token) const {
    if (!has_drafts()) return token + 1 == sequence.length ? sequence.last_slot : kNoSlot;
    return token < (options.drafts > 0 ? options.drafts : sequences.stop_indices.shape[1]) ? named_row(sequence, token)
                                                                                           : kNoSlot;
  }

  [[nodiscard]] constexpr TensorView state_after(const TensorView& pool, const Sequence& sequence,
                                                 std::int64_t token) const {
    return state_at(options.drafts > 0 ? options.stop_states : pool, row_after(sequence, token),
                    token * options.draft_stride);
  }

  /// The token that another follows. Negative tokens are the history.
  [[nodiscard]] constexpr std::int64_t parent(const Sequence& sequence, std::int64_t token) const {
    const TensorView& parents = options.draft_parents;
    if (parents.dims < 0 || token <= 0 || token >= parents.shape[1]) return token - 1;
    return clamped(integer_at(parents, sequence.index, token), 0, token - 1);
  }

 private:
  [[nodiscard]] constexpr std::int64_t named_row(const Sequence& sequence, std::int64_t stop) const {
    if (options.stop_states.dims < 0) return sequences.stop_slot(sequence, stop);
    const TensorView& rows = options.drafts > 0 ? options.draft_indices : sequences.stop_indices;
    const std::int64_t row =
        rows.dims < 0 ? sequence.index : integer_at(rows, sequence.index, rows.dims == 2 ? stop : 0);
    return row >= 0 && row < options.stop_states.shape[0] ? row : kNoSlot;
  }
};

}  // namespace deltarelay
