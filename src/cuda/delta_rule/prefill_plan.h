// What a scan that prefills in place knows of its pool. A small kernel plans each call on the device: which sequences
// the scan takes, where its ranges are cut, and after which chunks it stores a checkpoint.
#pragma once

#include <cstdint>

#include "core/integers.h"
#include "cuda/delta_rule/arguments.h"

namespace deltarelay::cuda {

struct alignas(16) PlannedSequence {
  int first_slot;
  int last_slot;
  int begin;   ///< Counted through the batch.
  int length;  ///< Negative for padding.
};

/// [rows, HV, K, V], of any float type. Strides count elements.
struct TypedStates {
  void* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t key_stride = 0;
  std::int64_t value_stride = 0;
  DType dtype = DType::float32;
};

/// The tensors that hold a prefill's states.
enum class Held : std::uint8_t {
  pool,
  checkpoints,  ///< The pool again, or the caller's own tensor for them.
  carried,      ///< float32 states at the chunk boundary before a checkpoint, where that is not float32 itself.
  /// For each range, the first state of the sequence that begins in it and is cut. The range that ends the sequence may
  /// overwrite its slot before this one starts it.
  openings,
  cuts,  ///< For each range, the state at its start.
  count
};

struct StateRow {
  Held tensor = Held::pool;
  int row = -1;
};

/// The scan stores `via` after `scanned` tokens. Unless that is the checkpoint, the recurrent kernel takes it on from
/// there, or for `scanned` = 0 from the sequence's first state.
struct Checkpoint {
  int tokens = 0;
  int row = -1;  ///< Negative where it is skipped.
  int scanned = 0;
  StateRow via;
};

struct PoolPlan {
  PlannedSequence* sequences = nullptr;  ///< Null where the scan has no pool.
  bool* stops = nullptr;                 ///< For each slot of the schedule: whether a checkpoint follows its chunk.
  int most_recurrent = 0;                ///< Sequences of up to so many tokens take the recurrent kernel.
  TypedStates tensors[static_cast<int>(Held::count)];

  // As in `Requests`.
  int columns = 0;
  int every = 0;
  int rows = 0;
  int padding_row = -1;
  Integers offsets;
  Integers indices;
  std::int64_t offset_column_stride = 0;
  std::int64_t index_column_stride = 0;
  bool carried_by_chunk = false;  ///< Whether `carried` has a row for each chunk, or else for each checkpoint.

  [[nodiscard]] constexpr const TypedStates& operator[](Held tensor) const { return tensors[static_cast<int>(tensor)]; }
  [[nodiscard]] constexpr bool scans(const PlannedSequence& sequence) const { return sequence.length > most_recurrent; }
  [[nodiscard]] constexpr bool skips(int index) const { return sequences != nullptr && !scans(sequences[index]); }
  [[nodiscard]] constexpr bool stops_after(int slot) const { return columns > 0 && stops[slot]; }

  [[nodiscard]] constexpr Checkpoint checkpoint(int index, const PlannedSequence& sequence, int column) const {
    const std::int64_t offset =
        offsets.data == nullptr ? (column + std::int64_t{1}) * every : offsets.at(index, column * offset_column_stride);
    const std::int64_t named = indices.data == nullptr ? index : indices.at(index, column * index_column_stride);
    if (offset < 0 || offset > sequence.length || named < 0 || named >= rows || named == padding_row) return {};
    const auto tokens = static_cast<int>(offset);
    const auto row = static_cast<int>(named);
    const int scanned = !scans(sequence) ? 0 : tokens == sequence.length ? tokens : tokens / kChunk * kChunk;
    if (scanned == 0) return {tokens, row, 0, {Held::pool, sequence.first_slot}};
    if (scanned == tokens || (*this)[Held::checkpoints].dtype == DType::float32) {
      return {tokens, row, scanned, {Held::checkpoints, row}};
    }
    const int carried = carried_by_chunk ? (sequence.begin + scanned) / kChunk - 1 : index * columns + column;
    return {tokens, row, scanned, {Held::carried, carried}};
  }
};

}  // namespace deltarelay::cuda
