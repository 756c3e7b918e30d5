// Finds a sequence's tokens and slots. Whatever the tensors hold, every token and slot named here exists.
// The functions are constexpr so that kernels on a GPU can call them too.
#pragma once

#include <cstdint>

#include "core/integers.h"
#include "deltarelay/tensor.h"

namespace deltarelay {

inline constexpr std::int64_t kNoSlot = -1;

/// An element of an int32 or int64 tensor with one or two dimensions.
constexpr std::int64_t integer_at(const TensorView& tensor, std::int64_t row, std::int64_t column = 0) {
  return integers_of(tensor).at(row, column * tensor.strides[1]);
}

constexpr std::int64_t clamped(std::int64_t value, std::int64_t low, std::int64_t high) {
  return value < low ? low : value > high ? high : value;
}

struct Sequence {
  std::int64_t index = 0;
  std::int64_t row = 0;    ///< Of the batch.
  std::int64_t begin = 0;  ///< Within the row.
  std::int64_t length = 0;
  bool padding = true;                ///< Its outputs are zero.
  std::int64_t first_slot = kNoSlot;  ///< What it starts from; none for zeros.
  std::int64_t last_slot = kNoSlot;   ///< Where its final state goes.

  /// Where its token `token` starts in a tensor [B, T, ...].
  [[nodiscard]] constexpr std::int64_t offset(const TensorView& tensor, std::int64_t token) const {
    return row * tensor.strides[0] + (begin + token) * tensor.strides[1];
  }
};

/// The fields are those of `Slots`. A stop is a place where a state is stored on the way: a checkpoint or a draft
/// token.
struct Sequences {
  std::int64_t count = 0;   ///< N
  std::int64_t tokens = 0;  ///< T
  std::int64_t slots = 0;
  std::int64_t padding_slot = kNoSlot;
  TensorView cu_seqlens;     ///< Optional.
  TensorView state_indices;  ///< Optional; without it sequence n has slot n.
  TensorView has_initial_state;
  TensorView num_accepted_tokens;
  TensorView stop_indices;  ///< Optional, [N, stops].
  std::int64_t stop_every = 1;

  [[nodiscard]] constexpr bool packed() const { return cu_seqlens.dims >= 0; }
  [[nodiscard]] constexpr bool has_drafts() const { return state_indices.dims == 2; }

  /// The tokens past the last boundary count as one more sequence, of padding.
  [[nodiscard]] constexpr std::int64_t count_with_tail() const { return count + (packed() ? 1 : 0); }

  /// Counted through the batch.
  [[nodiscard]] constexpr std::int64_t boundary(std::int64_t index) const {
    return packed() ? integers_of(cu_seqlens).boundary(index, tokens) : index * tokens;
  }

  [[nodiscard]] constexpr Sequence operator[](std::int64_t index) const {
    Sequence sequence{.index = index, .row = index, .length = tokens};
    if (packed()) {
      sequence.row = 0;
      sequence.begin = boundary(index);
      sequence.length = clamped((index == count ? tokens : boundary(index + 1)) - sequence.begin, 0, tokens);
    }
    if (index == count) return sequence;
    const std::int64_t column = num_accepted_tokens.dims < 0
                                    ? 0
                                    : clamped(integer_at(num_accepted_tokens, index), 1, state_indices.shape[1]) - 1;
    const std::int64_t slot = state_indices.dims < 0 ? index : slot_or_none(integer_at(state_indices, index, column));
    sequence.padding = slot == kNoSlot;
    if (has_history(index)) sequence.first_slot = slot;
    if (!has_drafts()) sequence.last_slot = slot;
    return sequence;
  }

  /// The stops that a sequence reaches. Stop s comes after (s + 1) * stop_every tokens.
  [[nodiscard]] constexpr std::int64_t stops(const Sequence& sequence) const {
    if (stop_indices.dims < 0 || sequence.padding) return 0;
    return clamped(sequence.length / stop_every, 0, stop_indices.shape[1]);
  }

  [[nodiscard]] constexpr std::int64_t stop_slot(const Sequence& sequence, std::int64_t stop) const {
    return slot_or_none(integer_at(stop_indices, sequence.index, stop));
  }

 private:
  [[nodiscard]] constexpr std::int64_t slot_or_none(std::int64_t slot) const {
    return slot >= 0 && slot < slots && slot != padding_slot ? slot : kNoSlot;
  }

  [[nodiscard]] constexpr bool has_history(std::int64_t index) const {
    const TensorView& flags = has_initial_state;
    return flags.dims < 0 || static_cast<const std::uint8_t*>(flags.data)[index * flags.strides[0]] != 0;
  }
};

}  // namespace deltarelay
