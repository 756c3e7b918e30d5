// What the kernels of sparse attention take, and the functions that launch them.
#pragma once

#include <cstdint>

#include "core/integers.h"
#include "cuda/divisor.h"
#include "cuda/rows.h"
#include "interface/attention_band.h"
#include "interface/sparse_kernels.h"

namespace deltarelay::cuda::sparse {

/// A float tensor of up to three dimensions, with any strides.
struct Elements {
  void* data = nullptr;  ///< Null where it is absent.
  std::int64_t strides[3] = {};
  int width = 0;  ///< Of the third dimension.
  DType dtype = DType::float32;

  [[nodiscard]] constexpr std::int64_t offset(int token, int head = 0, int column = 0) const {
    return token * strides[0] + head * strides[1] + column * strides[2];
  }
};

/// Where a query stands.
struct alignas(16) Place {
  int key_begin = 0;
  int position = -1;  ///< Negative in padding.
  int end = 0;        ///< Of the queries that follow it in its segment, or in its padding.
};

struct LocateArguments {
  const SparseSegment* uploaded = nullptr;
  SparseSegment single;  ///< Stands for a list of one, or of none.
  Integers boundaries;
  int count = 0;  ///< Of segments, or of documents.
  int queries = 0;
  Place* places = nullptr;
};

/// A float32 value for each query of a slice and each complete group of its document.
struct Plane {
  float* data = nullptr;
  std::int64_t width = 0;  ///< A multiple of 8.
  int first_query = 0;

  [[nodiscard]] constexpr float* row(int query) const { return data + (query - first_query) * width; }
};

/// The keys that a chosen group stands for.
enum class Reach : std::uint8_t {
  visible,   ///< Those that are not after the query.
  complete,  ///< All, if it is complete.
  last,      ///< Its last one, if it is complete.
};

/// What a slice of the queries has chosen.
struct Choices {
  const Place* places = nullptr;
  Interval slice;
  int group_size = 1;
  Reach reach = Reach::visible;
  const std::int32_t* indices = nullptr;  ///< Null where each query takes all its complete groups.
  std::int64_t strides[2] = {};
  int width = 0;

  [[nodiscard]] constexpr int slots(const Place& place) const {
    return place.position < 0 ? 0 : indices == nullptr ? (place.position + 1) / group_size : width;
  }

  /// `kNoGroup` for an index that stands for no key.
  [[nodiscard]] constexpr int group(int query, const Place& place, int slot) const {
    const int index = indices == nullptr ? slot : indices[query * strides[0] + slot * strides[1]];
    const SparseQuery own{place.key_begin, place.position, group_size};
    return (reach == Reach::visible ? own.sees(index) : own.scores(index)) ? index : kNoGroup;
  }
};

/// The rows of a tensor-core tile.
inline constexpr int kOwnRows = 16;

/// Up to 16 tokens of one side and one document, and the list of the other side's tokens that any of them meets.
struct Item {
  std::int64_t begin;  ///< In the entries.
  int count;
  int token;           ///< The first, whether or not it takes part.
  std::uint32_t mask;  ///< Those that do.
  int key_begin;
};

/// A list ascends in its tokens.
struct alignas(8) Entry {
  int token;
  std::uint32_t mask;  ///< Which of the item's tokens meet it.
};

/// All start at zero.
struct Counters {
  int drawn;  ///< The tasks that blocks have taken.
  int long_items;
  int short_items;
  int entries;
  std::uint32_t end_tile;        ///< Of the marked tiles of keys.
  std::uint32_t not_first_tile;  ///< The complement of the first, so that it too is a maximum.
};

/// Long items stand at the front and short ones at the back, so that the long ones start first.
struct Lists {
  Item* items = nullptr;
  int capacity = 0;  ///< In items.
  Entry* entries = nullptr;
  Counters* counters = nullptr;

  [[nodiscard]] constexpr int size() const { return counters->long_items + counters->short_items; }
  [[nodiscard]] constexpr const Item& operator[](int index) const {
    return items[index < counters->long_items ? index : capacity - 1 - (index - counters->long_items)];
  }
};

struct QueryListArguments {
  Choices choices;
  Lists lists;
  int queries_per_item = 1;
  std::int64_t entries_per_query = 0;
  Plane cleared;  ///< Optional. Set to zero at each chosen group.
};

/// The most queries in a slice whose keys are listed. At 16/2 heads of 256, q and dO of a key head then take 16 MiB,
/// and stay in the L2 cache.
inline constexpr int kMostListedQueries = 2048;

struct KeyListArguments {
  Choices choices;
  Lists lists;
  /// [tiles of 16 keys, or of 16 groups, `pitch`]: which of them a query meets. All zero before and after.
  std::uint16_t* marks = nullptr;
  int pitch = 0;  ///< A multiple of 8.
  int tiles = 0;
};

/// P = exp(scale q.k - row_max) * inverse_sum, and rowsum(dO * O).
struct alignas(16) RowConstants {
  float row_max;
  float inverse_sum;
  float dot;
};

struct ConstantArguments {
  Elements output;
  Elements grad_output;
  Elements row_max;
  Elements row_sum;
  int queries = 0;
  int heads = 0;
  RowConstants* constants = nullptr;  ///< [queries, heads]
};

/// A block keeps an item's rows, and gathers the rows of its list. In each pair, the first tensor is D wide and the
/// second DV.
struct WalkArguments {
  Lists lists;
  Rows own[2];               ///< q and dO, or k and v.
  Rows streamed[2];          ///< The other two.
  Divisor own_members;       ///< The heads of the item's side in a key head.
  Divisor streamed_members;  ///< Those of the other side.
  int token_step = 1;        ///< Between an item's tokens.
  int parts = 1;             ///< The tiles that an item's rows fill.
  Interval key_heads;
  float scale = 1;
  Elements result;  ///< Where the queries stay: the output, or the gradient of q.
  Rows sums[2];     ///< Where the keys stay: float32 sums of their gradients, in `key_heads` alone.

  Elements row_max;  ///< Written by attention's forward, and read for the loss.
  Elements row_sum;
  const RowConstants* constants = nullptr;  ///< In attention's backward.

  // Only for the loss.
  Plane plane;
  Divisor group_size;
  int chunks = 1;  ///< Blocks that share a list.
  Elements weights;
  Elements grad_weights;
};

/// Writes the float32 sums of some key heads to their gradient.
struct SumArguments {
  Rows sums;
  Elements result;
  int first_head = 0;
};

struct ScoreArguments {
  const Place* places = nullptr;
  Interval slice;
  int group_size = 1;
  Rows q;
  Rows k;
  Elements weights;
  float scale = 1;
  Plane scores;
};

struct SelectArguments {
  const Place* places = nullptr;
  Interval slice;
  int group_size = 1;
  Plane scores;
  int best = 1;
  bool tail = false;
  Elements indices;  ///< int32
  Elements row_max;
  Elements row_sum;
};

struct LossArguments {
  Choices choices;
  Plane scores;  ///< A backward replaces them by their gradient.
  Plane masses;
  Elements statistics;
  Elements loss;       ///< In a forward.
  Elements grad_loss;  ///< In a backward.
};

void locate(const LocateArguments& arguments, void* stream);
void list_for_queries(const QueryListArguments& arguments, void* stream);
void list_for_keys(const KeyListArguments& arguments, int multiprocessors, void* stream);

void compute_constants(const ConstantArguments& arguments, void* stream);
void attend(const WalkArguments& arguments, int multiprocessors, void* stream);
void attention_gradients(const WalkArguments& arguments, Side side, int multiprocessors, void* stream);
void store_sums(const SumArguments& arguments, void* stream);

/// Adds to the plane attention's weight on each group where `row_max` is present, and otherwise the indexer's scores.
void sum_over_heads(const WalkArguments& arguments, int multiprocessors, void* stream);
void compute_loss(const LossArguments& arguments, void* stream);
/// Of the keys where there are `sums`, and otherwise of the queries and weights. The plane has that of the scores.
void indexer_gradients(const WalkArguments& arguments, int multiprocessors, void* stream);

void compute_scores(const ScoreArguments& arguments, void* stream);
void select_best(const SelectArguments& arguments, void* stream);

namespace hopper {
/// Of 16-bit elements. Its products take whole pairs of strips, and the copies fill only the strips that have a column.
constexpr bool takes_width(int width) { return (width - 1) / 64 % 2 == 1; }

void compute_scores(const ScoreArguments& arguments, void* stream);
}  // namespace hopper

}  // namespace deltarelay::cuda::sparse
