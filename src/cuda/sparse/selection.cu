// The indexer's scores from sm_80 on, and each query's best groups among them.
#include "cuda/device/bits.cuh"
#include "cuda/device/dispatch.cuh"
#include "cuda/device/group_reduce.cuh"
#include "cuda/sparse/scan.cuh"
#include "cuda/sparse/scores.cuh"

namespace deltarelay::cuda::sparse {
namespace {

/// Four warps take a quarter each of the queries by the keys.
template <class E>
struct GeneralScores {
  static constexpr int kThreads = kWarpgroup;
  static constexpr int kKeys = kIsFloat<E> ? kTile : 2 * kTile;
  static constexpr int kStages = kIsFloat<E> ? 2 : 4;
  static constexpr int kStageStrips = 1;
  static constexpr int kRowBlocks = 2;
  static constexpr int kColumnBlocks = kKeys / 2 / kBlock;

  DELTARELAY_DEVICE static int first_row() { return thread_index() / kWarp % 2 * kTile / 2; }
  DELTARELAY_DEVICE static int first_column() { return thread_index() / kWarp / 2 * kKeys / 2; }

  template <class Memory, class Request>
  DELTARELAY_DEVICE static void multiply(Block (&products)[kRowBlocks][kColumnBlocks], const Memory& memory, int step,
                                         int width, Request request) {
    for_each_block<kRowBlocks * kColumnBlocks>([&](int i) { products[i / kColumnBlocks][i % kColumnBlocks] = {}; });
    const int top = first_row() / kBlock;
    const int key = first_column();
    DELTARELAY_NO_UNROLL
    for (int strip = 0; strip * kTile < width; ++strip) {
      wait_for_copies<kStages - 2>();
      __syncthreads();
      request();
      const Tile<E>& queries = memory.queries[(step + strip) % kStages][0][0];
      const auto add = [&](int b) {
        const Operand<E> left[kRowBlocks] = {queries.load(top, b), queries.load(top + 1, b)};
        for_each_block<kColumnBlocks>([&](int column) {
          const Operand<E> right = memory.keys[strip][key / kTile].load_right(key % kTile / kBlock + column, b);
          for_each_block<kRowBlocks>([&](int row) { multiply_add(products[row][column], left[row], right); });
        });
      };
      if constexpr (kIsFloat<E>) {
        DELTARELAY_NO_UNROLL
        for (int b = 0; b < kTileBlocks; ++b) add(b);
      } else {
        for_each_block(add);
      }
    }
  }
};

constexpr int kDigitBits = 11;
static_assert(1 << kDigitBits == kRound);

struct SelectMemory {
  WarpResults results;
  Scanner scanner;
  uint32_t counts[kRound];  ///< By digit, from the highest.
  uint32_t digit;
  uint32_t wanted;
};

/// Ascends with the score, and is the same for both zeros.
DELTARELAY_DEVICE uint32_t rank_of(float score) {
  const uint32_t bits = __float_as_uint(score + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

/// One query's scores.
struct ScoreRow {
  const float* scores;
  int groups;

  /// Calls `visit(i, score)` for this thread's groups in a round, where i counts from its first.
  template <class Visitor>
  DELTARELAY_DEVICE void visit_round(int round, Visitor visit) const {
    const int first = round + thread_index() * kHeld;
    if (first >= groups) return;
    float held[kHeld];
    load_floats(scores, DType::float32, first, held);
    for_each_block<kHeld>([&](int i) {
      if (first + i < groups) visit(i, held[i]);
    });
  }

  template <class Visitor>
  DELTARELAY_DEVICE void visit_all(Visitor visit) const {
    for (int round = 0; round < groups; round += kRound) visit_round(round, visit);
  }
};

/// The best groups are those above `rank`, and the first `ties` at it.
struct Threshold {
  uint32_t rank;
  uint32_t ties;
};

/// Digit by digit, from a histogram of the scores that agree with the digits so far.
DELTARELAY_DEVICE Threshold find_threshold(const ScoreRow& row, int best) {
  auto& memory = shared_memory<SelectMemory>();
  Threshold threshold{0, static_cast<uint32_t>(best)};
  uint32_t* const own = memory.counts + thread_index() * kHeld;
  for (int known = 0; row.groups > best && known < 32; known += kDigitBits) {
    for_each_block<kHeld>([&](int i) { own[i] = 0; });
    __syncthreads();
    const uint32_t high = ~(~0U >> known);
    row.visit_all([&](int, float score) {
      const uint32_t rank = rank_of(score);
      if ((rank & high) == threshold.rank) atomicAdd(memory.counts + (~(rank << known) >> (32 - kDigitBits)), 1U);
    });
    __syncthreads();
    uint32_t count = 0;
    for_each_block<kHeld>([&](int i) { count += own[i]; });
    uint32_t above = memory.scanner.sum(count).before;
    for_each_block<kHeld>([&](int i) {
      if (above < threshold.ties && threshold.ties <= above + own[i]) {
        memory.digit = kRound - 1 - (thread_index() * kHeld + i);
        memory.wanted = threshold.ties - above;
      }
      above += own[i];
    });
    __syncthreads();
    threshold = {threshold.rank | memory.digit << (32 - kDigitBits) >> known, memory.wanted};
  }
  return threshold;
}

DELTARELAY_DEVICE void store_statistics(const SelectArguments& arguments, const ScoreRow& row, int query) {
  float top = kNoScore;
  row.visit_all([&](int, float score) { top = fmaxf(top, score); });
  top = group_reduce(top, kScanThreads, [](float a, float b) { return fmaxf(a, b); });
  float sum = 0;
  row.visit_all([&](int, float score) { sum += exp_approx(score - top); });
  sum = group_sum(sum, kScanThreads);
  if (thread_index() != 0) return;
  write(top, arguments.row_max, query);
  write(sum, arguments.row_sum, query);
}

/// A block for each query.
__global__ void __launch_bounds__(kScanThreads) select_kernel(const __grid_constant__ SelectArguments arguments) {
  const int query = arguments.slice.begin + block_index();
  const SparseQuery place{0, arguments.places[query].position, arguments.group_size};
  const ScoreRow row{arguments.scores.row(query), place.complete_groups()};
  const auto choose = [&](uint32_t slot, int group) {
    static_cast<int32_t*>(arguments.indices.data)[arguments.indices.offset(query, static_cast<int>(slot))] = group;
  };
  const Threshold threshold = find_threshold(row, arguments.best);

  uint32_t above = 0;
  uint32_t tied = 0;
  for (int round = 0; round < row.groups; round += kRound) {
    uint32_t is_above = 0;
    uint32_t is_tied = 0;
    row.visit_round(round, [&](int i, float score) {
      is_above |= (rank_of(score) > threshold.rank ? 1U : 0U) << i;
      is_tied |= (rank_of(score) == threshold.rank ? 1U : 0U) << i;
    });
    const Prefix prefix = shared_memory<SelectMemory>().scanner.sum(__popc(is_above) << 16 | __popc(is_tied));
    for (int i = 0; (is_above | is_tied) >> i != 0; ++i) {
      const uint32_t earlier = (1U << i) - 1;
      const uint32_t ties = tied + (prefix.before & 0xFFFFU) + __popc(is_tied & earlier);
      if ((is_above >> i & 1) == 0 && ((is_tied >> i & 1) == 0 || ties >= threshold.ties)) continue;
      choose(above + (prefix.before >> 16) + __popc(is_above & earlier) + min(ties, threshold.ties),
             round + thread_index() * kHeld + i);
    }
    above += prefix.total >> 16;
    tied += prefix.total & 0xFFFFU;
  }
  const int chosen = min(row.groups, arguments.best);
  for (int slot = chosen + thread_index(); slot < arguments.best + (arguments.tail ? 1 : 0); slot += kScanThreads)
    choose(slot, slot == chosen && arguments.tail && place.has_tail() ? row.groups : kNoGroup);
  if (arguments.row_max.data != nullptr) store_statistics(arguments, row, query);
}

}  // namespace

void compute_scores(const ScoreArguments& arguments, void* stream) {
  with_element_type(arguments.q.dtype, [&]<class E>(E) { launch_scores<E, GeneralScores<E>>(arguments, stream); });
}

void select_best(const SelectArguments& arguments, void* stream) {
  launch(select_kernel, {arguments.slice.size(), kScanThreads, sizeof(SelectMemory)}, arguments, stream);
}

}  // namespace deltarelay::cuda::sparse
