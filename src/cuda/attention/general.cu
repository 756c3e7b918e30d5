// Attention from sm_80 on, for every type, size and mask. Four warps hold 16 rows each, and 128 columns of each result;
// wider results take several blocks. Head sizes are run-time loops over tiles, so each type has three kernels.
#include "cuda/attention/fragments.cuh"
#include "cuda/attention/mask.cuh"
#include "cuda/attention/results.cuh"
#include "cuda/attention/score_gradients.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/device/dispatch.cuh"
#include "cuda/device/tile.cuh"

namespace deltarelay::cuda::attention::general {
namespace {

constexpr int kThreads = kWarpgroup;
constexpr int kSliceTiles = 2;
constexpr int kSliceColumns = kSliceTiles * kTile;

enum class Kind : uint8_t { forward, queries, keys };

constexpr int tiles_across(const Rows& rows) { return (rows.width + kTile - 1) / kTile; }

/// A block's own rows stay in shared memory, but in float32 they might not fit, and are streamed too.
template <class E>
struct Memory {
  static constexpr int kStages = kIsFloat<E> ? 2 : 4;

  Tile<E> streamed[kStages];
  Tile<E> own[kIsFloat<E> ? kStages : 2 * kMaxAttentionDim / kTile];

  static std::size_t bytes(const PassArguments& pass) {
    return sizeof(Tile<E>) *
           (kStages + (kIsFloat<E> ? kStages : tiles_across(pass.own[0]) + tiles_across(pass.own[1])));
  }
};

/// A block's work, and the tiles that it reads. For each block of columns, from the last, and each query head, they
/// are: those of the first streamed tensor for S, of the second for dP, of the first for the first result, and of the
/// second for the second.
template <class E, Kind kKind>
class Stream {
 public:
  DELTARELAY_DEVICE Stream(const PassArguments& pass, TileOrder::Item item, int slice)
      : tile(pass.schedule.tiles[item.slot]),
        head(item.head),
        row(tile.first_row + warp_index() * kBlock),
        blocks(tile.blocks(kTileRows, kTile)),
        members(kKind == Kind::keys ? pass.group : 1),
        pass_(pass),
        memory_(shared_memory<Memory<E>>()),
        slice_(slice),
        block_(blocks.end - 1) {
    if (blocks.empty()) return;
    if constexpr (!kIsFloat<E>) {
      for (int step = 0; step < depth(0) + depth(1); ++step) copy_own(memory_.own[step], step);
    }
    for (int stage = 0; stage + 1 < kStages; ++stage) request();
  }

  const WorkTile tile;
  const int head;
  const int row;  ///< The warp's first.
  const Interval blocks;
  const int members;  ///< The query heads that it walks.

  [[nodiscard]] DELTARELAY_DEVICE int query_head(int member) const {
    return kKind == Kind::keys ? head * members + member : head;
  }

  /// pairs = own streamed^T, of the first tensors or the second.
  DELTARELAY_DEVICE void multiply_pairs(Strip& pairs, int which) {
    for_each_block([&](int b) { pairs[b] = {}; });
    for (int index = 0; index < depth(which); ++index) {
      const int stage = next();
      const Tile<E>& own = memory_.own[kIsFloat<E> ? stage : which * depth(0) + index];
      OperandStrip<E> left;
      for_each_block([&](int b) { left[b] = own.load(warp_, b); });
      add_times_transpose(pairs, left, memory_.streamed[stage]);
    }
  }

  /// result += left streamed, over this block's slice of the columns.
  DELTARELAY_DEVICE void add_to(Strip (&result)[kSliceTiles], const OperandStrip<E>& left, int which) {
    DELTARELAY_UNROLL
    for (int index = 0; index < kSliceTiles; ++index) {
      if (index < slice_tiles(which)) add_times(result[index], left, memory_.streamed[next()]);
    }
  }

  DELTARELAY_DEVICE void hide(Strip& pairs, int block, int member, float hidden) const {
    const int first_column = tile.first_column(block, kTile);
    const Interval open = open_blocks(tile.band, row, kBlock, kTile);
    if (block < open.begin || block >= open.end) hide_outside(pairs, tile.band, row, first_column, hidden);
    const Mask& mask = pass_.mask;
    if (mask.data == nullptr) return;
    const uint8_t* const origin = mask.data + query_head(member) * mask.head_stride +
                                  tile.band.row_begin * mask.row_stride + tile.band.column_begin * mask.column_stride;
    for_each_element<kTileBlocks>([&](int b, int e) {
      // Missing rows and columns are hidden already.
      const int own = max(row + block_row(e), 0);
      const int column = max(first_column + b * kBlock + block_column(e), 0);
      if (origin[own * mask.row_stride + column * mask.column_stride] == 0) pairs[b][e] = hidden;
    });
  }

  DELTARELAY_DEVICE void store(const Strip (&result)[kSliceTiles], int which, const RowValues& factors) const {
    DELTARELAY_UNROLL
    for (int index = 0; index < kSliceTiles; ++index) {
      store_result<E>(pass_, which, tile.band, row, head, slice_ * kSliceColumns + index * kTile, result[index],
                      factors);
    }
  }

 private:
  static constexpr int kStages = Memory<E>::kStages;

  // An absent tensor has no width.
  [[nodiscard]] DELTARELAY_DEVICE int depth(int which) const { return tiles_across(pass_.own[which]); }
  [[nodiscard]] DELTARELAY_DEVICE int slice_tiles(int which) const {
    return min(max(tiles_across(pass_.results[which]) - slice_ * kSliceTiles, 0), int{kSliceTiles});
  }

  /// What is missing becomes zero.
  DELTARELAY_DEVICE static void copy(Tile<E>& destination, const Rows& rows, int begin, int first, int of_head,
                                     int index) {
    constexpr int kAcross = kTile / kVector<E>;
    const int column = thread_index() % kAcross * kVector<E>;
    const int top = thread_index() / kAcross;
    const E* const origin = row_of<E>(rows, begin, of_head);
    DELTARELAY_UNROLL
    for (int step = 0; step < kTile; step += kThreads / kAcross) {
      const int token = first + top + step;
      const bool valid = token >= 0 && index * kTile + column < rows.width;
      copy_async(destination.at(top + step, column),
                 valid ? origin + token * rows.token_stride + index * kTile + column : origin, valid);
    }
  }

  DELTARELAY_DEVICE void copy_own(Tile<E>& destination, int step) const {
    const int which = step < depth(0) ? 0 : 1;
    copy(destination, pass_.own[which], tile.band.row_begin, tile.first_row, head, step - which * depth(0));
  }

  DELTARELAY_DEVICE void request() {
    if (block_ >= blocks.begin) {
      const int stage = requested_++ % kStages;
      const int past_pairs = step_ - depth(0) - depth(1);
      const int which = past_pairs < 0 ? step_ >= depth(0) : past_pairs >= slice_tiles(0);
      const int index =
          past_pairs < 0 ? step_ - which * depth(0) : slice_ * kSliceTiles + past_pairs - which * slice_tiles(0);
      if (kIsFloat<E> && past_pairs < 0) copy_own(memory_.own[stage], step_);
      copy(memory_.streamed[stage], pass_.streamed[which], tile.band.column_begin, tile.first_column(block_, kTile),
           kKind == Kind::keys ? query_head(member_) : head / pass_.group, index);
      step_ = past_pairs + 1 == slice_tiles(0) + slice_tiles(1) ? 0 : step_ + 1;
      if (step_ == 0 && ++member_ == members) {
        member_ = 0;
        --block_;
      }
    }
    commit_copies();
  }

  /// The stage of the next tile, which has arrived.
  DELTARELAY_DEVICE int next() {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    request();
    return taken_++ % kStages;
  }

  const PassArguments& pass_;
  Memory<E>& memory_;
  const int warp_ = warp_index();
  const int slice_;
  // The next tile to request.
  int block_;
  int member_ = 0;
  int step_ = 0;
  unsigned requested_ = 0;
  unsigned taken_ = 0;
};

template <class E>
DELTARELAY_DEVICE void attend(const PassArguments& pass, Stream<E, Kind::forward>& stream, bool with_statistics) {
  Softmax softmax(1);  // The scale may be negative, so it is applied first.
  Strip output[kSliceTiles] = {};
  for (int block = stream.blocks.end - 1; block >= stream.blocks.begin; --block) {
    Strip scores;
    stream.multiply_pairs(scores, 0);
    scale_rows(scores, {pass.scale, pass.scale});
    stream.hide(scores, block, 0, -kInfinity);
    if (softmax.observe(scores)) {
      const RowValues shrink = softmax.follow();
      DELTARELAY_UNROLL
      for (Strip& strip : output) scale_rows(strip, shrink);
    }
    softmax.weigh(scores);
    OperandStrip<E> weights;
    round_strip(weights, scores);
    stream.add_to(output, weights, 1);
  }
  stream.store(output, 1, softmax.finish());
  if (with_statistics) softmax.store(pass, 1, stream.tile.band, stream.row, stream.head);
}

/// dQ = scale dS K; or, with everything transposed, dK = scale dS^T Q and dV = P^T dO.
template <class E, Kind kKind>
DELTARELAY_DEVICE void differentiate(const PassArguments& pass, Stream<E, kKind>& stream) {
  Strip first[kSliceTiles] = {};
  Strip second[kSliceTiles] = {};
  const Gains gains =
      Gains::of<E>(pass.peaks, pass.heads, stream.tile, stream.head, kKind == Kind::keys ? 1 : pass.group);
  const auto visit = [&](int block, int member, const auto& queries) {
    Strip weights;
    Strip grad_weights;
    stream.multiply_pairs(weights, 0);
    recompute_weights(weights, pass.scale, queries);
    stream.hide(weights, block, member, 0);
    stream.multiply_pairs(grad_weights, 1);
    OperandStrip<E> left;
    score_gradients(left, weights, grad_weights, queries, gains);
    stream.add_to(first, left, 0);
    if constexpr (kKind == Kind::keys) {
      round_strip(left, weights);
      stream.add_to(second, left, 1);
    }
  };
  for (int block = stream.blocks.end - 1; block >= stream.blocks.begin; --block) {
    if constexpr (kKind == Kind::keys) {
      for (int member = 0; member < stream.members; ++member) {
        visit(block, member,
              QueryColumns{pass.constants_of(stream.tile.query_slot + block, stream.query_head(member))});
      }
    } else {
      visit(block, 0, QueryRows::of(pass, stream.tile, stream.row, stream.head));
    }
  }
  stream.store(first, 0, {pass.scale * gains.undo(0), pass.scale * gains.undo(0)});
  if constexpr (kKind == Kind::keys) stream.store(second, 1, {gains.undo(1), gains.undo(1)});
}

constexpr int slices_of(const PassArguments& pass) {
  return (std::max(pass.results[0].width, pass.results[1].width) + kSliceColumns - 1) / kSliceColumns;
}

template <class E, Kind kKind>
__global__ void __launch_bounds__(kThreads) attention_kernel(const __grid_constant__ PassArguments pass) {
  const int slice = block_index() % slices_of(pass);
  Stream<E, kKind> stream(pass, pass.schedule.item(block_index() / slices_of(pass)), slice);
  if (stream.tile.band.rows == 0 || (pass.accumulate && stream.blocks.empty())) return;
  if constexpr (kKind == Kind::forward) {
    attend(pass, stream, slice == 0);
  } else {
    differentiate(pass, stream);
  }
}

template <Kind kKind>
void launch_kind(const PassArguments& pass, void* stream) {
  with_element_type(pass.own[0].dtype, [&]<class E>(E) {
    launch(attention_kernel<E, kKind>,
           {int64_t{pass.schedule.items()} * slices_of(pass), kThreads, Memory<E>::bytes(pass)}, pass, stream);
  });
}

}  // namespace

void forward(const PassArguments& arguments, int /*multiprocessors*/, void* stream) {
  launch_kind<Kind::forward>(arguments, stream);
}

void gradients(const PassArguments& arguments, Side side, int /*multiprocessors*/, void* stream) {
  side == Side::queries ? launch_kind<Kind::queries>(arguments, stream) : launch_kind<Kind::keys>(arguments, stream);
}

}  // namespace deltarelay::cuda::attention::general
