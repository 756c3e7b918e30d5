// Moves a scan's states between a warp's registers and the tensors of a `PoolPlan`.
#pragma once

#include "cuda/delta_rule/prefill_plan.h"
#include "cuda/delta_rule/states.cuh"
#include "cuda/device/bits.cuh"

namespace deltarelay::cuda {

/// A warp's 16 value columns of one head, from `value` on. In registers they are `gain` times too large.
template <int kTiles, bool kWhole = false>
class PooledRows {
 public:
  using Rows = WarpRows<kTiles, kWhole>;

  DELTARELAY_DEVICE PooledRows(const PoolPlan& plan, const Problem& problem, int head, int value, float gain)
      : plan_(plan), problem_(problem), head_(head), value_(value), gain_(gain) {}

  DELTARELAY_DEVICE void load(Rows& state, const Piece& piece, int range) const {
    StateRow source{piece.starts_document ? Held::openings : Held::cuts, range};
    if (piece.starts_document && piece.ends_document) source = {Held::pool, plan_.sequences[piece.document].first_slot};
    state.visit([](Block& block, int) { block = {}; });
    if (source.row < 0) return;
    const DType dtype = plan_[source.tensor].dtype;
    with_size(dtype, [&](auto type) {
      walk(state, source, type, [&](float& held, char* place) { held = __uint_as_float(load_bits(place, type, 0)); });
    });
    state.visit([&](Block& block, int) {
      block = make_block([&](int e) { return widen_bits(__float_as_uint(block[e]), dtype) * gain_; });
    });
  }

  /// The checkpoints that follow a chunk, and after a sequence's last one its final state. Each lane looks at a column.
  DELTARELAY_DEVICE void store(Rows& state, int index, const Chunk& chunk) const {
    const PlannedSequence sequence = plan_.sequences[index];
    const int done = chunk.flat + chunk.length - sequence.begin;
    DELTARELAY_NO_UNROLL
    for (int column = lane_index(); column - lane_index() <= plan_.columns; column += kWarp) {
      StateRow own;
      if (column == plan_.columns && done == sequence.length) own = {Held::pool, sequence.last_slot};
      if (column < plan_.columns) {
        const Checkpoint checkpoint = plan_.checkpoint(index, sequence, column);
        if (checkpoint.scanned == done) own = checkpoint.via;
      }
      DELTARELAY_NO_UNROLL
      for (uint32_t lanes = __ballot_sync(kAllLanes, own.row >= 0); lanes != 0; lanes &= lanes - 1) {
        const int lane = __popc(~lanes & (lanes - 1));
        const StateRow destination{static_cast<Held>(__shfl_sync(kAllLanes, static_cast<int>(own.tensor), lane)),
                                   __shfl_sync(kAllLanes, own.row, lane)};
        const float factor = inverse_of(gain_);
        with_dtype(plan_[destination.tensor].dtype, [&](auto type) {
          walk(state, destination, type, [&](float held, char* place) { store_float(place, type, 0, held * factor); });
        });
      }
    }
  }

 private:
  /// As `WarpRows::walk`, with the address of each element.
  template <class Visitor>
  DELTARELAY_DEVICE void walk(Rows& state, StateRow at, DType dtype, Visitor visitor) const {
    if (kWhole && value_ >= problem_.value_dim) return;
    const TypedStates& states = plan_[at.tensor];
    const int value = opaque(value_ + block_row(0));
    const int keys = value < problem_.value_dim ? problem_.key_dim - block_column(0) : 0;
    const int lower_keys = value + 8 < problem_.value_dim ? keys : 0;
    const int64_t key_bytes = states.key_stride * float_bytes(dtype);
    const int64_t value_bytes = states.value_stride * float_bytes(dtype);
    char* place = static_cast<char*>(states.data) + block_column(0) * key_bytes + value * value_bytes +
                  (at.row * states.row_stride + head_ * states.head_stride) * float_bytes(dtype);
    state.visit([&](Block& block, int column) {
      if (column >= problem_.key_dim) return;
      DELTARELAY_UNROLL
      for (int e = 0; e < 8; ++e) {
        if (kWhole || column + e / 4 * 8 + e % 2 < (row_half(e) == 0 ? keys : lower_keys)) {
          visitor(block[e], place + row_half(e) * 8 * value_bytes + e % 2 * key_bytes);
        }
        if (e % 4 == 3) place = opaque(place + 8 * key_bytes);
      }
    });
  }

  const PoolPlan& plan_;
  const Problem& problem_;
  int head_;
  int value_;
  float gain_;
};

}  // namespace deltarelay::cuda
