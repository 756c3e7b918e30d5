// The indexer's scores of a slice. A block keeps some groups' keys in shared memory, and streams 64 queries past them,
// head by head. A family says how it multiplies; each score is the same sum wherever its query and key lie.
#pragma once

#include "cuda/device/launch.cuh"
#include "cuda/device/tile.cuh"
#include "cuda/sparse/elements.cuh"
#include "interface/attention_kernels.h"

namespace deltarelay::cuda::sparse {

inline constexpr int kScoreQueries = 2 * kTile;  ///< Of a block.

/// Copies `kRows` rows that lie `stride` apart to strips of 64 columns, from strip `first` of the tensor on. Rows past
/// `count`, and columns past `width` within a strip, become zero.
template <int kThreads, int kRows, class E, int kStrips>
DELTARELAY_DEVICE void copy_strips(Tile<E> (&strips)[kStrips][kRows / kTile], const E* origin, int64_t stride,
                                   int count, int width, int first = 0) {
  constexpr int kAcross = kTile / kVector<E>;
  const int left = thread_index() % kAcross * kVector<E>;
  DELTARELAY_UNROLL
  for (int top = 0; top < kRows; top += kThreads / kAcross) {
    const int row = top + thread_index() / kAcross;
    for_each_block<kStrips>([&](int strip) {
      const int column = (first + strip) * kTile + left;
      const bool valid = row < count && column < width;
      if (column - left < width)
        copy_async(strips[strip][top / kTile].at(row % kTile, left), valid ? origin + row * stride + column : origin,
                   valid);
    });
  }
}

/// A `Family` has its sizes, the `first_row` and `first_column` of a warp's blocks, and `multiply`, which gives one
/// head's products. That waits for each stage from `step` on, and makes a `request` after each wait.
template <class E, class Family>
struct ScoreMemory {
  Tile<E> keys[kMaxAttentionDim / kTile][Family::kKeys / kTile];
  Tile<E> queries[Family::kStages][Family::kStageStrips][1];
};

/// For up to 64 queries of one segment, once their keys are on their way.
template <class E, class Family>
DELTARELAY_DEVICE void score_queries(const ScoreArguments& arguments, Interval queries, int first_group) {
  constexpr int kStages = Family::kStages;
  auto& memory = shared_memory<ScoreMemory<E, Family>>();
  const Rows& q = arguments.q;
  const int depth = (q.width - 1) / (Family::kStageStrips * kTile) + 1;
  int requested = 0;
  const auto request = [&] {
    const int head = requested / depth;
    if (head < q.heads) {
      const E* const origin = static_cast<const E*>(q.data) + queries.begin * q.token_stride + head * q.head_stride;
      copy_strips<Family::kThreads, kTile>(memory.queries[requested % kStages], origin, q.token_stride, queries.size(),
                                           q.width, (requested - head * depth) * Family::kStageStrips);
    }
    commit_copies();
    ++requested;
  };
  while (requested + 1 < kStages) request();  // NOLINT(bugprone-infinite-loop): it counts itself.

  const int top = queries.begin + Family::first_row();
  Block scores[Family::kRowBlocks][Family::kColumnBlocks] = {};
  for (int head = 0; head < q.heads; ++head) {
    RowValues weights[Family::kRowBlocks];
    for_each_block<2 * Family::kRowBlocks>([&](int i) {
      const int query = top + i / 2 * kBlock + block_row(i % 2 * 2);
      weights[i / 2][i % 2] = weight_of(arguments.weights, min(query, queries.end - 1), head);
    });
    Block products[Family::kRowBlocks][Family::kColumnBlocks];
    Family::multiply(products, memory, head * depth, q.width, request);
    for_each_block<Family::kRowBlocks * Family::kColumnBlocks>([&](int i) {
      const int row = i / Family::kColumnBlocks;
      const int column = i % Family::kColumnBlocks;
      scores[row][column] = make_block([&](int e) {
        return fmaf(fmaxf(products[row][column][e], 0), weights[row][row_half(e)], scores[row][column][e]);
      });
    });
  }

  for_each_block<Family::kRowBlocks * Family::kColumnBlocks * 4>([&](int i) {
    const int row = i / 4 / Family::kColumnBlocks;
    const int column = i / 4 % Family::kColumnBlocks;
    const int e = i % 4 * 2;
    const int query = top + row * kBlock + block_row(e);
    const int group = first_group + Family::first_column() + column * kBlock + block_column(e);
    if (query >= queries.end || group >= arguments.scores.width) return;
    *reinterpret_cast<float2*>(arguments.scores.row(query) + group) = {scores[row][column][e] * arguments.scale,
                                                                       scores[row][column][e + 1] * arguments.scale};
  });
}

constexpr int query_blocks(const ScoreArguments& arguments) { return (arguments.slice.size() - 1) / kScoreQueries + 1; }

template <class E, class Family>
__global__ void __launch_bounds__(Family::kThreads) score_kernel(const __grid_constant__ ScoreArguments arguments) {
  const int first_group = block_index() / query_blocks(arguments) * Family::kKeys;
  const int first = arguments.slice.begin + block_index() % query_blocks(arguments) * kScoreQueries;
  const int end = first + min(kScoreQueries, arguments.slice.end - first);
  const int size = arguments.group_size;
  int loaded_until = first;
  for (Interval queries{first, first}; queries.end < end;) {
    const Place place = arguments.places[queries.end];
    queries = {queries.end, queries.end + min(min(place.end, end) - queries.end, kTile)};
    if (place.position < 0 || (place.position + queries.size()) / size <= first_group) continue;
    __syncthreads();
    if (queries.begin >= loaded_until) {
      const Rows& k = arguments.k;
      const int groups = (place.position + place.end - queries.begin) / size;
      const int64_t row = place.key_begin + int64_t{first_group} * size + size - 1;
      copy_strips<Family::kThreads, Family::kKeys>(shared_memory<ScoreMemory<E, Family>>().keys,
                                                   static_cast<const E*>(k.data) + row * k.token_stride,
                                                   size * k.token_stride, groups - first_group, k.width);
      loaded_until = place.end;
    }
    score_queries<E, Family>(arguments, queries, first_group);
  }
}

template <class E, class Family>
void launch_scores(const ScoreArguments& arguments, void* stream) {
  const int64_t key_blocks = (arguments.scores.width + Family::kKeys - 1) / Family::kKeys;
  launch(score_kernel<E, Family>,
         {key_blocks * query_blocks(arguments), Family::kThreads, sizeof(ScoreMemory<E, Family>)}, arguments, stream);
}

}  // namespace deltarelay::cuda::sparse
