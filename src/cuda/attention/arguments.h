// What the attention kernels take, and the functions that launch them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/integers.h"
#include "cuda/rows.h"
#include "cuda/runtime.h"
#include "interface/attention_band.h"

namespace deltarelay::cuda::attention {

/// float32 [T, H].
struct Statistic {
  float* data = nullptr;
  std::int64_t token_stride = 0;
  std::int64_t head_stride = 0;

  [[nodiscard]] constexpr float& at(std::int64_t token, int head) const {
    return data[token * token_stride + head * head_stride];
  }
};

/// Tiles and blocks are counted back from the end of their band, so only the first is short, and its missing places
/// have negative indices. This is how many are missing.
constexpr int missing(int count, int size) { return (size - count % size) % size; }

/// The rows of a band that one block of threads works on. A slot that holds no tile has a band without rows.
struct alignas(16) WorkTile {
  Band band;
  int first_row = 0;
  int query_slot = 0;  ///< Of the band's first queries, in a list of tiles of `kConstantRows` queries.

  /// The blocks of `size` columns that any of its `rows` rows meets.
  [[nodiscard]] constexpr Interval blocks(int rows, int size) const {
    const Interval met = band.columns_of({std::max(first_row, 0), first_row + rows});
    const int shift = missing(band.columns, size);
    return met.empty() ? Interval{} : Interval{(met.begin + shift) / size, (met.end + shift + size - 1) / size};
  }

  [[nodiscard]] constexpr int first_column(int block, int size) const {
    return block * size - missing(band.columns, size);
  }
};

/// Bands that cover one side's tokens in order: uploaded, or else one alone, or else those of the documents.
struct BandList {
  const Band* uploaded = nullptr;
  Band single;
  int count = 0;
};

/// Boundaries on the device.
struct Boundaries {
  Integers values;
  int tokens = 0;
};

/// Tile j of band b has the slot `row_begin` / `tile_rows` + b + j.
struct ListArguments {
  BandList bands[2];  ///< By side.
  Boundaries boundaries[2];
  AttentionWindow window;
  Side side = Side::queries;
  int tile_rows = 0;
  int slots = 0;
  WorkTile* tiles = nullptr;
  int* counters = nullptr;  ///< `kCounters` of them, which are set to zero.
};

inline constexpr int kCounters = 2;

/// The order of the work: sections of key heads one after another, so that what they read stays in the L2 cache, and in
/// each section the tiles that a causal mask makes longest first.
struct TileOrder {
  const WorkTile* tiles = nullptr;
  int* counter = nullptr;  ///< The items that persistent blocks have drawn.
  int slots = 0;
  int key_heads = 0;
  int members = 0;  ///< The heads of the tiles' side in one key head.
  int section = 0;  ///< In key heads. The first section may have fewer.
  bool descending = false;

  struct Item {
    int slot;
    int head;
  };

  [[nodiscard]] constexpr int items() const { return slots * key_heads * members; }

  [[nodiscard]] constexpr Item item(int index) const {
    const int first_heads = key_heads % section * members;
    const bool in_first = index < first_heads * slots;
    const int heads = in_first ? first_heads : section * members;
    const int rest = in_first ? index : index - first_heads * slots;
    const int step = rest / heads;
    const int place = step % slots;
    return {descending ? slots - 1 - place : place, (in_first ? 0 : first_heads) + step / slots * heads + rest % heads};
  }
};

inline constexpr int kConstantRows = 64;

/// What the backward needs to know of a tile of queries: P = exp2(log2(e) scale q.k - log2_sum), and rowsum(dO * O).
struct alignas(16) RowConstants {
  float log2_sum[kConstantRows];
  float dot[kConstantRows];
};

/// The largest squared lengths of a band's rows in one key head, as the bits of floats. They give dS its gain.
struct alignas(8) Peaks {
  std::uint32_t gradients;  ///< Of dO.
  std::uint32_t values;     ///< Of V and O.
};

struct ConstantArguments {
  Rows output;
  Rows grad_output;
  Statistic row_max;
  Statistic row_sum;
  const WorkTile* tiles = nullptr;
  int slots = 0;
  RowConstants* constants = nullptr;  ///< [slots, H]
  Rows values;
  Peaks* peaks = nullptr;  ///< [slots, H], by a band's `query_slot` and key head. Only float16 has them.
};

/// By a band's rows and columns, from the start of their tensors.
struct Mask {
  const std::uint8_t* data = nullptr;
  std::int64_t head_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
};

/// 64 rows and 64 columns of a sum.
struct alignas(16) Share {
  float values[64 * 64];
};

/// A gradient while blocks add to it, by the slots of a list of tiles.
struct Sums {
  Share* shares = nullptr;
  int heads = 0;
  int halves = 0;  ///< The rows of a tile, over 64.
  int strips = 0;  ///< The columns, over 64.

  /// No device has room for 2^31 shares.
  [[nodiscard]] constexpr int index(int slot, int head, int half, int strip) const {
    return ((slot * heads + head) * halves + half) * strips + strip;
  }
};

inline constexpr int kSenders = 4;

/// A kernel keeps a tile of its own side, and streams the other side past it. In each pair, the first tensor is D wide
/// and the second DV.
struct PassArguments {
  Rows own[2];       ///< q and dO, or k and v.
  Rows streamed[2];  ///< The other two.
  Rows results[2];   ///< None and the output, dq and none, or dk and dv. They have the type of q, or float32.
  bool accumulate = false;
  TileOrder schedule;
  float scale = 1;
  int heads = 0;
  int group = 0;           ///< Query heads in a key head.
  int streamed_heads = 1;  ///< That pass by one item. It divides `group`, and is 1 where the queries stay.
  Mask mask;
  Statistic row_max;                        ///< In a forward.
  Statistic row_sum;                        ///< Likewise.
  const RowConstants* constants = nullptr;  ///< In a backward.
  Sums sums[3];                             ///< Of dk, dv and dq, in a backward of one pass; see there.
  /// Where those sums have a fixed order: how far each sender of an item has come, as [slots, H, `kSenders`]. The first
  /// to reach a share then overwrites it.
  int* progress = nullptr;
  /// Where that pass takes a launch for each slice of the bands' queries: this slice's blocks, and the most blocks of
  /// any band, which the first launch finds.
  Interval slice;
  std::uint32_t* most_blocks = nullptr;
  const Peaks* peaks = nullptr;

  [[nodiscard]] constexpr const RowConstants& constants_of(int slot, int head) const {
    return constants[static_cast<std::int64_t>(slot) * heads + head];
  }
};

void list_tiles(const ListArguments& arguments, void* stream);
void compute_constants(const ConstantArguments& arguments, void* stream);
/// Writes `sums` to result `which` of the pass of `side`, whose tiles they follow. Tiles that meet no
/// column get zeros.
void store_sums(const PassArguments& pass, Side side, int which, const Sums& sums, void* stream);
void merge(const AttentionMerge& arguments, void* stream);

/// The kernels of one family. `gradients` runs once for each side.
struct Family {
  int tile_rows;
  void (*forward)(const PassArguments& arguments, int multiprocessors, void* stream);
  void (*gradients)(const PassArguments& arguments, Side side, int multiprocessors, void* stream);
};

namespace general {
inline constexpr int kTileRows = 64;
void forward(const PassArguments& arguments, int multiprocessors, void* stream);
void gradients(const PassArguments& arguments, Side side, int multiprocessors, void* stream);
}  // namespace general

/// For sm_90, 16-bit types, a positive scale and no explicit mask.
namespace hopper {
inline constexpr int kTileRows = 128;

struct Widths {
  int first;
  int second;
};

/// The head sizes of the smallest kernel that holds these.
constexpr Widths padded(int first, int second) {
  if (first <= 64 && second <= 64) return {64, 64};
  if (first <= 192 && second <= 128) return {first <= 128 ? 128 : 192, 128};
  return {256, 256};
}

void forward(const PassArguments& arguments, int multiprocessors, void* stream);
void gradients(const PassArguments& arguments, Side side, int multiprocessors, void* stream);
/// The backward of one pass over tiles of keys, for head sizes above 64. It adds dq to its `sums`. It does the same
/// with dk and dv, unless an item streams its whole group: then it writes them to `results`.
void all_gradients(const PassArguments& arguments, int multiprocessors, void* stream);
}  // namespace hopper

}  // namespace deltarelay::cuda::attention
