// The frame of every kernel that follows a list. Four warps keep 16 rows of an item, and at each step
//   1. each gathers 16 rows of the list, and multiplies the item's rows by them, and
//   2. once they have exchanged those blocks, each adds to its own columns of the results.
#pragma once

#include <algorithm>

#include "cuda/device/dispatch.cuh"
#include "cuda/device/tile.cuh"
#include "cuda/sparse/elements.cuh"
#include "interface/attention_kernels.h"

namespace deltarelay::cuda::sparse {

inline constexpr int kWalkWarps = kTileBlocks;
inline constexpr int kWalkThreads = kWalkWarps * kWarp;
inline constexpr int kWidthTiles = kMaxAttentionDim / kTile;

/// A row of one of the tensors.
struct Row {
  int token;
  int head;
  uint32_t mask;  ///< An item's row has its token's bit, and a list's row its entry's. 0 where there is no row.
};

template <class E>
struct WalkMemory {
  static constexpr int kStages = kIsFloat<E> ? 1 : 2;

  Tile<E> stages[kStages][kWidthTiles];
  float4 exchange[kWalkWarps][2][kWarp];
  RowConstants constants[kStages][kTile / 2];
  Row rows[kStages][kTile];
  int task;
};

/// Calls `visit(item, index)` for each item and each index below `count`. Blocks draw those tasks, index by index.
template <class E, class Visitor>
DELTARELAY_DEVICE void for_each_task(const Lists& lists, int count, Visitor visit) {
  int& drawn = shared_memory<WalkMemory<E>>().task;
  const int items = lists.size();
  while (items > 0) {
    __syncthreads();
    if (thread_index() == 0) drawn = atomicAdd(&lists.counters->drawn, 1);
    __syncthreads();
    const int task = drawn;
    if (task / items >= count) return;
    visit(Item{lists[task % items]}, task / items);
  }
}

/// With `kPair`, warps 0 and 1 take 32 rows of the first tensor, and warps 2 and 3 the same of the second.
/// Where `kFull`, every tensor is 256 wide, which frees a step of its branches and of half its instructions.
template <class E, bool kFull, bool kPair>
class Walk {
 public:
  static constexpr int kBlocks = kPair ? kWalkWarps / 2 : kWalkWarps;
  static constexpr int kRows = kBlocks * kBlock;

  /// `index` counts the parts of each key head.
  DELTARELAY_DEVICE Walk(const WalkArguments& walk, const Item& item, int index)
      : walk_(walk),
        item_(item),
        key_head_(walk.key_heads.begin + index / walk.parts),
        first_row_(index % walk.parts * kOwnRows),
        own_{own_row(block_row(0)), own_row(block_row(2))} {}

  /// Of this thread's two rows.
  [[nodiscard]] DELTARELAY_DEVICE const Row& own(int half) const { return own_[half]; }
  [[nodiscard]] DELTARELAY_DEVICE int tensor() const { return warp_ / kBlocks; }
  /// Among all the item's rows, by token and then by head.
  [[nodiscard]] DELTARELAY_DEVICE int first_row() const { return first_row_; }
  [[nodiscard]] DELTARELAY_DEVICE const Row& streamed(int column) const { return memory_.rows[stage_][column]; }

  // For element `e` of this warp's block of the step.
  [[nodiscard]] DELTARELAY_DEVICE int column_of(int e) const { return warp_ % kBlocks * kBlock + block_column(e); }
  [[nodiscard]] DELTARELAY_DEVICE bool meets(int e) const {
    return (streamed(column_of(e)).mask & own_[row_half(e)].mask) != 0;
  }
  /// Only in a run `with_constants`.
  [[nodiscard]] DELTARELAY_DEVICE RowConstants constants(int e) const {
    return memory_.constants[stage_][column_of(e)];
  }

  /// At each step a warp shares `shape(its products)`, with `hidden` for the rows that do not meet. Then `use(first)`
  /// follows, with the step's first row.
  template <class Shape, class Use>
  DELTARELAY_DEVICE void run(float hidden, bool with_constants, Shape shape, Use use) {
    const int rows = item_.count * walk_.streamed_members.value();
    if (rows == 0) return;
    __syncthreads();
    Operand<E> kept[kIsFloat<E> ? 1 : kWidthTiles * kTileBlocks];
    Entry next = entry_at(0);
    if constexpr (!kIsFloat<E>) {
      if (walk_.own[tensor()].width > 0) gather(1, walk_.own[tensor()], own_row(lane_index() % kBlock));
      commit_copies();
      request(0, 0, next, with_constants);
      wait_for_copies<1>();
      __syncwarp();
      for_each_block<kWidthTiles * kTileBlocks>(
          [&](int b) { kept[b] = memory_.stages[1][b / kTileBlocks].load(warp_, b % kTileBlocks); });
    }
    stage_ = 0;
    for (int first = 0; first < rows; first += kRows, stage_ = (stage_ + 1) % kStages) {
      if constexpr (kStages == 1) {
        __syncthreads();
        request(0, first, next, with_constants);
      }
      wait_for_copies<0>();
      __syncthreads();
      if (kStages > 1 && first + kRows < rows) request(1 - stage_, first + kRows, next, with_constants);
      if (walk_.own[tensor()].width > 0) {
        const Block shaped = shape(multiply(kept));
        share(make_block([&](int e) { return meets(e) ? shaped[e] : hidden; }));
      }
      __syncthreads();
      use(first);
    }
  }

  /// The other warps may read it after a barrier.
  DELTARELAY_DEVICE void share(const Block& block) const {
    memory_.exchange[warp_][0][lane_index()] = {block[0], block[1], block[2], block[3]};
    memory_.exchange[warp_][1][lane_index()] = {block[4], block[5], block[6], block[7]};
  }

  [[nodiscard]] DELTARELAY_DEVICE Block shared(int warp) const {
    const float4 left = memory_.exchange[warp][0][lane_index()];
    const float4 right = memory_.exchange[warp][1][lane_index()];
    return {left.x, left.y, left.z, left.w, right.x, right.y, right.z, right.w};
  }

  /// One element of the warps' blocks side by side.
  [[nodiscard]] DELTARELAY_DEVICE float shared(int row, int column) const {
    const float4& held = memory_.exchange[column / kBlock][column / 8 % 2][row % 8 * 4 + column % 8 / 2];
    return reinterpret_cast<const float*>(&held)[row / 8 * 2 + column % 2];
  }

  /// result += left (the step's `block`-th 16 rows of tensor `which`), in this warp's columns. In float16, only a left
  /// side that `is_bounded` is rounded to it: gradients may lie far outside its range.
  DELTARELAY_DEVICE void add_to(Strip& result, const Block& left, int which, int block, bool is_bounded = false) const {
    const Operand<E> rounded = round_to<E>(left);
    for_each_block([&](int b) {
      if (!has_column(walk_.streamed[which], first_column(b))) return;
      const Operand<E> right = memory_.stages[stage_][b].load_right_transposed(which * kBlocks + block, warp_);
      if (std::is_same_v<E, Float16> && !is_bounded) {
        multiply_add_wide<E>(result[b], left * kTruncationMakeup<E>, widen(right));
      } else {
        multiply_add(result[b], rounded, right);
      }
    });
  }

  DELTARELAY_DEVICE void store(const Strip& result, const RowValues& factors) const {
    for_each_block([&](int b) {
      DELTARELAY_UNROLL
      for (int e = 0; e < 8; ++e) {
        const Row& row = own_[row_half(e)];
        const int column = first_column(b) + block_column(e);
        if (row.mask != 0 && column < walk_.result.width)
          write(result[b][e] * factors[row_half(e)], walk_.result, row.token, row.head, column);
      }
    });
  }

  /// No other block adds to these rows.
  DELTARELAY_DEVICE void add_to_sums(const Strip& result, int which, float factor) const {
    const Rows& sums = walk_.sums[which];
    const auto for_each_pair = [&](auto visit) {
      for_each_block<4 * kTileBlocks>([&](int pair) {
        const int e = pair % 4 * 2;
        const Row& row = own_[row_half(e)];
        const int column = first_column(pair / 4) + block_column(e);
        if (row.mask == 0 || !has_column(sums, column)) return;
        float* const place = static_cast<float*>(sums.data) + row.token * sums.token_stride +
                             (row.head - walk_.key_heads.begin) * sums.head_stride + column;
        visit(pair, *reinterpret_cast<float2*>(place), result[pair / 4][e], result[pair / 4][e + 1]);
      });
    };
    float2 before[4 * kTileBlocks] = {};
    for_each_pair([&](int pair, const float2& sum, float, float) { before[pair] = sum; });
    for_each_pair([&](int pair, float2& sum, float x, float y) {
      sum = {before[pair].x + x * factor, before[pair].y + y * factor};
    });
  }

 private:
  static constexpr int kStages = WalkMemory<E>::kStages;

  DELTARELAY_DEVICE static bool has_column(const Rows& tensor, int column) { return kFull || column < tensor.width; }
  [[nodiscard]] DELTARELAY_DEVICE int first_column(int b) const { return b * kTile + warp_ * kBlock; }

  [[nodiscard]] DELTARELAY_DEVICE Row own_row(int row) const {
    const Divisor members = walk_.own_members;
    const int index = members.quotient(first_row_ + row);
    const uint32_t mask = item_.mask & 1U << index;
    return {mask == 0 ? 0 : item_.token + index * walk_.token_step,
            key_head_ * members.value() + members.remainder(first_row_ + row), mask};
  }

  /// The row that this lane describes in the step from `first` on.
  [[nodiscard]] DELTARELAY_DEVICE int lane_row(int first) const {
    return first + warp_ % kBlocks * kBlock + lane_index() % kBlock;
  }

  [[nodiscard]] DELTARELAY_DEVICE Entry entry_at(int first) const {
    const int index = walk_.streamed_members.quotient(lane_row(first));
    return index < item_.count ? walk_.lists.entries[item_.begin + index] : Entry{};
  }

  /// Starts the copies of a step, and the load of the next one's entry.
  DELTARELAY_DEVICE void request(int stage, int first, Entry& entry, bool with_constants) const {
    const Divisor members = walk_.streamed_members;
    const Row row{entry.token, key_head_ * members.value() + members.remainder(lane_row(first)), entry.mask};
    entry = entry_at(first + kRows);
    gather(stage, walk_.streamed[tensor()], row);
    if (tensor() == 0 && lane_index() < kBlock) {
      memory_.rows[stage][lane_row(0)] = row;
      if (kPair && with_constants) {
        copy_async(&memory_.constants[stage][lane_row(0)],
                   walk_.constants + int64_t{row.token} * walk_.streamed[0].heads + row.head, row.mask != 0);
      }
    }
    commit_copies();
  }

  /// Lane l names row l % 16 of this warp's part of the stage. What is missing becomes zero.
  DELTARELAY_DEVICE void gather(int stage, const Rows& tensor, const Row& row) const {
    constexpr int kLanesOfARow = 8;
    constexpr int kStep = kLanesOfARow * kVector<E>;
    // Where there is no row, its token is 0 and its head may lie past the last.
    const int64_t named = row.token * tensor.token_stride + (row.mask == 0 ? 0 : row.head) * tensor.head_stride;
    const uint32_t present = __ballot_sync(kAllLanes, row.mask != 0);
    const int lane = lane_index();
    const int left = lane % kLanesOfARow * kVector<E>;
    DELTARELAY_UNROLL
    for (int top = 0; top < kBlock; top += kWarp / kLanesOfARow) {
      const int own = top + lane / kLanesOfARow;
      const E* const source = static_cast<const E*>(tensor.data) + __shfl_sync(kAllLanes, named, own);
      DELTARELAY_UNROLL
      for (int first = 0; first < kMaxAttentionDim; first += kStep) {
        if (!has_column(tensor, first)) break;
        const bool inside = has_column(tensor, first + left);
        copy_async(memory_.stages[stage][first / kTile].at(warp_ * kBlock + own, first % kTile + left),
                   inside ? source + left + first : source, inside && (present >> own & 1) != 0);
      }
    }
  }

  /// float32 rows would not fit in the registers, and come from the cache each time.
  template <int kKept>
  [[nodiscard]] DELTARELAY_DEVICE Block multiply(const Operand<E> (&kept)[kKept]) const {
    const Rows& own = walk_.own[tensor()];
    const auto right = [&](int b) {
      return memory_.stages[stage_][b / kTileBlocks].load_right(warp_, b % kTileBlocks);
    };
    Block sums[2] = {};
    if constexpr (kIsFloat<E>) {
      DELTARELAY_NO_UNROLL
      for (int b = 0; b * kBlock < own.width; ++b) {
        Operand<E> left;
        for_each_block([&](int p) {
          const Row& row = own_[p % 2];
          const int column = b * kBlock + block_column(2 * p);
          const int64_t offset = row.token * own.token_stride + row.head * own.head_stride + column;
          left.pair[p] =
              row.mask != 0 && column < own.width ? static_cast<const float2*>(own.data)[offset / 2] : float2{};
        });
        multiply_add(sums[0], left, right(b));
      }
    } else {
      for_each_block<kWidthTiles>([&](int tile) {
        if (!has_column(own, tile * kTile)) return;
        for_each_block(
            [&](int b) { multiply_add(sums[b % 2], kept[tile * kTileBlocks + b], right(tile * kTileBlocks + b)); });
      });
    }
    return sums[0] + sums[1];
  }

  const WalkArguments& walk_;
  WalkMemory<E>& memory_ = shared_memory<WalkMemory<E>>();
  const Item item_;
  const int warp_ = warp_index();
  const int key_head_;
  const int first_row_;
  const Row own_[2];
  int stage_ = 0;
};

/// `kernel_of(E{}, std::bool_constant<kFull>{})` is a kernel. Only bfloat16 has full ones.
template <class KernelOf>
void launch_walk(KernelOf kernel_of, const WalkArguments& walk, int multiprocessors, void* stream) {
  constexpr int kResidentBlocks = 3;
  fill_zero(&walk.lists.counters->drawn, sizeof(int), stream);
  const auto start = [&]<class E>(E type, auto full) {
    launch(kernel_of(type, full), {int64_t{kResidentBlocks} * multiprocessors, kWalkThreads, sizeof(WalkMemory<E>)},
           walk, stream);
  };
  const auto is_full = [](const Rows& rows) { return rows.width == 0 || rows.width == kMaxAttentionDim; };
  if (walk.own[0].dtype == DType::bfloat16 && std::ranges::all_of(walk.streamed, is_full))
    return start(Bfloat16{}, std::true_type{});
  with_element_type(walk.own[0].dtype, [&](auto type) { start(type, std::false_type{}); });
}

}  // namespace deltarelay::cuda::sparse
