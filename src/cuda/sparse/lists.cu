// Turns the chosen groups into lists: for neighbouring queries the keys that any of them meets, and the reverse.
#include <algorithm>

#include "cuda/device/launch.cuh"
#include "cuda/sparse/arguments.h"
#include "cuda/sparse/scan.cuh"

namespace deltarelay::cuda::sparse {
namespace {

constexpr int kWindowGroups = 8 * kRound;
constexpr int kLongList = 256;

/// The first of `count` that `is_past`, which then holds for all later ones.
template <class Predicate>
DELTARELAY_DEVICE int first_past(int count, Predicate is_past) {
  int low = 0;
  while (low < count) {
    const int middle = low + (count - low) / 2;
    if (is_past(middle)) {
      count = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

/// If boundaries ever decrease, every token counts as padding.
__global__ void __launch_bounds__(kScanThreads) locate_kernel(const __grid_constant__ LocateArguments arguments) {
  const auto segment = [&](int index) {
    if (arguments.boundaries.data == nullptr)
      return arguments.uploaded == nullptr ? arguments.single : arguments.uploaded[index];
    const int begin = arguments.boundaries.boundary(index, arguments.queries);
    return SparseSegment{begin, arguments.boundaries.boundary(index + 1, arguments.queries) - begin, begin, 0};
  };
  bool ordered = true;
  for (int index = thread_index(); index < arguments.count; index += kScanThreads)
    ordered &= segment(index).queries >= 0;
  const int count = sync_barrier_all(0, kScanThreads, ordered) ? arguments.count : 0;

  const int64_t first = block_index() * kScanThreads + thread_index();
  for (int64_t query = first; query < arguments.queries; query += int64_t{gridDim.x} * kScanThreads) {
    const int index = first_past(count, [&](int i) { return segment(i).query_begin + segment(i).queries > query; });
    const SparseSegment own = index < count ? segment(index) : SparseSegment{.query_begin = arguments.queries};
    arguments.places[query] = query < own.query_begin ? Place{.end = static_cast<int>(own.query_begin)}
                                                      : Place{static_cast<int>(own.key_begin),
                                                              static_cast<int>(own.position + query - own.query_begin),
                                                              static_cast<int>(own.query_begin + own.queries)};
  }
}

DELTARELAY_DEVICE void add_item(const Lists& lists, const Item& item) {
  const bool is_long = item.count >= kLongList;
  const int index = atomicAdd(is_long ? &lists.counters->long_items : &lists.counters->short_items, 1);
  lists.items[is_long ? index : lists.capacity - 1 - index] = item;
}

DELTARELAY_DEVICE void mark(uint16_t* marks, int64_t index, uint32_t bits) {
  atomicOr(reinterpret_cast<uint32_t*>(marks) + index / 2, bits << index % 2 * 16);
}

/// Reads a thread's marks, and leaves zeros.
DELTARELAY_DEVICE void take_marks(uint32_t (&masks)[kHeld], uint16_t* marks) {
  const uint4 packed = *reinterpret_cast<uint4*>(marks);
  const uint32_t words[4] = {packed.x, packed.y, packed.z, packed.w};
  DELTARELAY_UNROLL
  for (int i = 0; i < kHeld; ++i) masks[i] = words[i / 2] >> i % 2 * 16 & 0xFFFFU;
  if ((packed.x | packed.y | packed.z | packed.w) != 0) *reinterpret_cast<uint4*>(marks) = {};
}

struct QueryListMemory {
  alignas(16) uint16_t marks[kWindowGroups];
  Scanner scanner;
};

/// Marks the groups of a window that `queries` have chosen.
DELTARELAY_DEVICE void mark_groups(const QueryListArguments& arguments, Interval queries, int window) {
  const Choices& choices = arguments.choices;
  for (int query = queries.begin; query < queries.end; ++query) {
    const Place place = choices.places[query];
    for (int slot = thread_index(); slot < choices.slots(place); slot += kScanThreads) {
      const int group = choices.group(query, place, slot);
      if (group < window || group - window >= kWindowGroups) continue;
      mark(shared_memory<QueryListMemory>().marks, group - window, 1U << (query - queries.begin));
      if (arguments.cleared.data != nullptr) arguments.cleared.row(query)[group] = 0;
    }
  }
  __syncthreads();
}

/// Of queries that share a segment.
DELTARELAY_DEVICE void list_keys(const QueryListArguments& arguments, Interval queries) {
  auto& memory = shared_memory<QueryListMemory>();
  const Choices& choices = arguments.choices;
  const Place place = choices.places[queries.begin];
  const int size = choices.group_size;
  const int last_position = place.position + queries.size() - 1;
  const int groups = place.position < 0 ? 0 : last_position / size + 1;
  const int skipped = choices.reach == Reach::last ? size - 1 : 0;
  Item item{(queries.begin - choices.slice.begin) * arguments.entries_per_query, 0, queries.begin,
            (1U << queries.size()) - 1, place.key_begin};

  for (int round = 0; round < groups; round += kRound) {
    if (round % kWindowGroups == 0) mark_groups(arguments, queries, round);
    const int first = round + thread_index() * kHeld;
    uint32_t masks[kHeld];
    take_marks(masks, memory.marks + first % kWindowGroups);
    const auto keys = [&](int i) { return masks[i] == 0 ? 0 : min(size, last_position + 1 - (first + i) * size); };
    int count = 0;
    DELTARELAY_UNROLL
    for (int i = 0; i < kHeld; ++i) count += max(keys(i) - skipped, 0);
    const Prefix prefix = memory.scanner.sum(count);
    Entry* next = arguments.lists.entries + item.begin + item.count + prefix.before;
    DELTARELAY_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      DELTARELAY_NO_UNROLL
      for (int key = skipped; key < keys(i); ++key) {
        const int position = (first + i) * size + key;
        *next++ = {place.key_begin + position, masks[i] & ~0U << max(position - place.position, 0)};
      }
    }
    item.count += static_cast<int>(prefix.total);
  }
  if (thread_index() == 0) add_item(arguments.lists, item);
}

__global__ void __launch_bounds__(kScanThreads)
    query_list_kernel(const __grid_constant__ QueryListArguments arguments) {
  auto& memory = shared_memory<QueryListMemory>();
  for (int first = thread_index() * kHeld; first < kWindowGroups; first += kRound)
    *reinterpret_cast<uint4*>(memory.marks + first) = {};
  __syncthreads();
  const Interval slice = arguments.choices.slice;
  const int first = slice.begin + block_index() * arguments.queries_per_item;
  const int end = first + min(arguments.queries_per_item, slice.end - first);
  for (Interval queries{first, first}; queries.end < end;) {
    queries = {queries.end, min(arguments.choices.places[queries.end].end, end)};
    list_keys(arguments, queries);
  }
}

/// The rows of the keys that one bit of a mark spans. No two complete groups end within the same such span.
DELTARELAY_DEVICE int rows_per_bit(const Choices& choices) {
  return choices.reach == Reach::last ? choices.group_size : 1;
}

__global__ void __launch_bounds__(kScanThreads) mark_keys_kernel(const __grid_constant__ KeyListArguments arguments) {
  const Choices& choices = arguments.choices;
  const int query = choices.slice.begin + block_index();
  const Place place = choices.places[query];
  const SparseQuery own{place.key_begin, place.position, choices.group_size};
  const int step = rows_per_bit(choices);
  if (thread_index() == 0 && place.position >= 0) {
    atomicMax(&arguments.lists.counters->not_first_tile, ~static_cast<uint32_t>(place.key_begin / step / kOwnRows));
    atomicMax(&arguments.lists.counters->end_tile,
              static_cast<uint32_t>((place.key_begin + place.position) / step / kOwnRows + 1));
  }
  for (int slot = thread_index(); slot < choices.slots(place); slot += kScanThreads) {
    const int group = choices.group(query, place, slot);
    if (group == kNoGroup) continue;
    const bool last = choices.reach == Reach::last;
    int bit = static_cast<int>(last ? own.indexer_row(group) : own.first_row(group)) / step;
    for (int left = last ? 1 : own.visible_keys(group); left > 0;) {
      const int count = min(left, kOwnRows - bit % kOwnRows);
      mark(arguments.marks, int64_t{bit / kOwnRows} * arguments.pitch + block_index(),
           ((1U << count) - 1) << bit % kOwnRows);
      bit += count;
      left -= count;
    }
  }
}

/// One item for each document that has keys in the tile.
DELTARELAY_DEVICE void list_queries(const KeyListArguments& arguments, int tile) {
  static_assert(kMostListedQueries <= kRound);
  Scanner& scanner = shared_memory<Scanner>();
  const Choices& choices = arguments.choices;
  const int first = choices.slice.begin + thread_index() * kHeld;
  uint32_t masks[kHeld] = {};
  if (thread_index() * kHeld < arguments.pitch)
    take_marks(masks, arguments.marks + int64_t{tile} * arguments.pitch + thread_index() * kHeld);
  // One more than where the query's document starts, or 0 once it is listed.
  uint32_t documents[kHeld];
  DELTARELAY_UNROLL
  for (int i = 0; i < kHeld; ++i) documents[i] = masks[i] == 0 ? 0 : choices.places[first + i].key_begin + 1;

  const auto larger = [](uint32_t a, uint32_t b) { return max(a, b); };
  while (true) {
    uint32_t document = 0;
    DELTARELAY_UNROLL
    for (const uint32_t own : documents) document = larger(document, own);
    document = scanner.scan(document, larger).total;
    if (document == 0) return;

    // The count in the upper half, and the union of the masks in the lower.
    const auto join = [](uint32_t a, uint32_t b) { return (a + (b & 0xFFFF0000U)) | (b & 0xFFFFU); };
    uint32_t held = 0;
    DELTARELAY_UNROLL
    for (int i = 0; i < kHeld; ++i) held = join(held, documents[i] == document ? 1U << 16 | masks[i] : 0);
    const Prefix prefix = scanner.scan(held, join);
    const int count = static_cast<int>(prefix.total >> 16);
    const uint32_t begin =
        scanner.sum(thread_index() == 0 ? atomicAdd(&arguments.lists.counters->entries, count) : 0).total;

    Entry* next = arguments.lists.entries + begin + (prefix.before >> 16);
    DELTARELAY_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      if (documents[i] != document) continue;
      *next++ = {first + i, masks[i]};
      documents[i] = 0;
    }
    const int step = rows_per_bit(choices);
    const int key_begin = static_cast<int>(document - 1);
    const int token = tile * kOwnRows * step + (key_begin % step + step - 1) % step;
    if (thread_index() == 0) add_item(arguments.lists, {begin, count, token, prefix.total & 0xFFFFU, key_begin});
  }
}

__global__ void __launch_bounds__(kScanThreads) key_list_kernel(const __grid_constant__ KeyListArguments arguments) {
  const Counters& counters = *arguments.lists.counters;
  const int end = static_cast<int>(counters.end_tile);
  if (end == 0) return;
  for (int tile = static_cast<int>(~counters.not_first_tile) + block_index(); tile < end;
       tile += static_cast<int>(gridDim.x))
    list_queries(arguments, tile);
}

}  // namespace

void locate(const LocateArguments& arguments, void* stream) {
  constexpr int kMostBlocks = 128;
  launch(locate_kernel, {std::min(arguments.queries / kScanThreads + 1, kMostBlocks), kScanThreads, 0}, arguments,
         stream);
}

void list_for_queries(const QueryListArguments& arguments, void* stream) {
  const int blocks = (arguments.choices.slice.size() - 1) / arguments.queries_per_item + 1;
  fill_zero(arguments.lists.counters, sizeof(Counters), stream);
  launch(query_list_kernel, {blocks, kScanThreads, sizeof(QueryListMemory)}, arguments, stream);
}

void list_for_keys(const KeyListArguments& arguments, int multiprocessors, void* stream) {
  constexpr int kResidentBlocks = 8;
  fill_zero(arguments.lists.counters, sizeof(Counters), stream);
  launch(mark_keys_kernel, {arguments.choices.slice.size(), kScanThreads, 0}, arguments, stream);
  launch(key_list_kernel, {std::min(arguments.tiles, kResidentBlocks * multiprocessors), kScanThreads, sizeof(Scanner)},
         arguments, stream);
}

}  // namespace deltarelay::cuda::sparse
