// Lays out the attention kernels' memory, chooses their family, and launches them in order.
#include <algorithm>
#include <limits>
#include <string>
#include <vector>

#include "core/arena.h"
#include "cuda/attention/arguments.h"
#include "cuda/attention/kernels.h"
#include "cuda/staging.h"
#include "deltarelay/error.h"

namespace deltarelay::cuda {
namespace attention {
namespace {

constexpr Family kGeneral{general::kTileRows, general::forward, general::gradients};
constexpr Family kHopper = [] {
  if constexpr (kHasHopper) return Family{hopper::kTileRows, hopper::forward, hopper::gradients};
  return kGeneral;
}();

Statistic statistic_of(const TensorView& view) {
  return {static_cast<float*>(view.data), view.strides[0], view.strides[1]};
}

/// The part of a backward's pass that `count` key heads from `first` on make up.
PassArguments some_heads(PassArguments pass, Side side, int first, int count) {
  const int own = side == Side::queries ? pass.group : 1;
  const int streamed = pass.group / own;
  for (int which = 0; which < 2; ++which) {
    pass.own[which] = pass.own[which].some_heads(first * own, count * own);
    pass.results[which] = pass.results[which].some_heads(first * own, count * own);
    pass.streamed[which] = pass.streamed[which].some_heads(first * streamed, count * streamed);
  }
  pass.constants += std::int64_t{first} * pass.group;
  if (pass.peaks != nullptr) pass.peaks += first;
  return pass;
}

/// What the host knows of a call's bands.
struct Extent {
  std::int64_t length = 0;  ///< The mean.
  std::int64_t width = 0;   ///< The widest.
  std::int64_t most_queries = 0;

  [[nodiscard]] std::int64_t reach() const { return std::min(length, width); }
  [[nodiscard]] bool is_window() const { return width < length; }
};

Extent extent_of(const AttentionProblem& problem) {
  const auto width = [](const auto& band) { return band.highest - band.lowest + 1; };
  if (problem.cu_seqlens_q.present()) {
    const std::int64_t documents = std::max<std::int64_t>(problem.cu_seqlens_q.shape[0] - 1, 1);
    return {std::min(problem.q.shape[0], problem.k.shape[0]) / documents, width(problem.window), problem.q.shape[0]};
  }
  Extent extent;
  for (const AttentionSegment& segment : problem.segments) {
    extent.length += std::min(segment.queries, segment.keys);
    extent.width = std::max(extent.width, width(segment));
    extent.most_queries = std::max(extent.most_queries, segment.queries);
  }
  extent.length /= std::max<std::int64_t>(std::ssize(problem.segments), 1);
  return extent;
}

/// One forward or backward. Without an execution it launches nothing, and only measures its workspace.
class Call {
 public:
  Call(const AttentionProblem& problem, const Choice& choice, const Execution* execution)
      : problem_(problem),
        device_(device_properties(problem.q.device.index)),
        family_(choice.family == KernelFamily::fastest && suits_hopper() ? kHopper : kGeneral),
        choice_(choice),
        extent_(extent_of(problem)),
        execution_(execution),
        arena_(execution == nullptr ? Buffer{} : execution->workspace) {}

  /// Returns the size of the workspace.
  std::size_t run(const AttentionForwardParams& params) {
    if (problem_.q.shape[0] == 0) return 0;
    take_bands(Side::queries);
    PassArguments pass = pass_of(Side::queries, family_.tile_rows);
    pass.own[0] = staging_.input(problem_.q);
    pass.streamed[0] = staging_.input(problem_.k);
    pass.streamed[1] = staging_.input(problem_.v);
    pass.results[1] = staging_.output(params.result.output, false);
    pass.row_max = statistic_of(params.result.row_max);
    pass.row_sum = statistic_of(params.result.row_sum);
    if (live()) family_.forward(pass, device_.multiprocessors, execution_->stream);
    staging_.finish();
    return arena_.bytes();
  }

  std::size_t run(const AttentionBackwardParams& params) {
    take_bands(Side::queries);
    take_bands(Side::keys);
    const Rows sides[2][2] = {{staging_.input(problem_.q), staging_.input(params.grad_output)},
                              {staging_.input(problem_.k), staging_.input(problem_.v)}};
    const PassArguments small_tiles = pass_of(Side::queries, kConstantRows);
    const int slots = small_tiles.schedule.slots;
    const std::size_t records = static_cast<std::size_t>(slots) * problem_.heads();
    const ConstantArguments constants{staging_.input(params.result.output),
                                      sides[0][1],
                                      statistic_of(params.result.row_max),
                                      statistic_of(params.result.row_sum),
                                      small_tiles.schedule.tiles,
                                      slots,
                                      arena_.take<RowConstants>(records),
                                      sides[1][1],
                                      problem_.q.dtype == DType::float16 ? arena_.take<Peaks>(records) : nullptr};
    if (live()) compute_constants(constants, execution_->stream);

    const bool in_one_pass = suits_one_pass();
    PassArguments passes[2];
    for (const Side side : {Side::queries, Side::keys}) {
      const int own = static_cast<int>(side);
      const bool is_listed = side == Side::queries && (in_one_pass || family_.tile_rows == kConstantRows);
      PassArguments& pass = passes[own] = is_listed ? small_tiles : pass_of(side, family_.tile_rows);
      std::ranges::copy(sides[own], pass.own);
      std::ranges::copy(sides[1 - own], pass.streamed);
      pass.constants = constants.constants;
      pass.peaks = constants.peaks;
      pass.accumulate = side == Side::keys ? params.accumulate_keys : params.accumulate_queries;
      pass.results[0] = staging_.output(side == Side::keys ? params.grad_k : params.grad_q, pass.accumulate);
      if (side == Side::keys) pass.results[1] = staging_.output(params.grad_v, pass.accumulate);
      if (live() && !in_one_pass && tokens(side) > 0) {
        family_.gradients(pass, side, device_.multiprocessors, execution_->stream);
      }
    }
    if (in_one_pass) run_one_pass(passes[0], passes[1], params.deterministic);
    staging_.finish();
    return arena_.bytes();
  }

 private:
  [[nodiscard]] bool live() const { return execution_ != nullptr; }

  [[nodiscard]] bool suits_hopper() const {
    constexpr float kSmallestScale = 1e-30F;
    return kHasHopper && device_.major == 9 && problem_.q.dtype != DType::float32 && !problem_.mask.present() &&
           problem_.scale >= kSmallestScale;
  }

  [[nodiscard]] bool suits_one_pass() const {
    const int size = std::max(problem_.key_dim(), problem_.value_dim());
    const bool groups_heads = problem_.heads() > problem_.key_heads() && !extent_.is_window();
    const int factor = groups_heads ? 1 : size > 128 ? 2 : 4;
    return &family_ == &kHopper && size > 64 && extent_.reach() >= factor * choice_.one_pass_reach;
  }

  [[nodiscard]] bool is_long() const { return extent_.reach() >= choice_.long_reach; }

  Sums take_sums(const PassArguments& pass, int heads, int tile_rows, int width) {
    Sums sums{.heads = heads, .halves = tile_rows / 64, .strips = width / 64};
    sums.shares = arena_.take<Share>(static_cast<std::size_t>(pass.schedule.slots) * sums.index(1, 0, 0, 0));
    return sums;
  }

  /// An item that streams several heads waits less for a fixed order, and hands on dk and dv less often. But many heads
  /// of a long document, or several of a window, crowd each other out of the L2 cache.
  [[nodiscard]] int heads_of_an_item(const PassArguments& keys, int key_heads) const {
    constexpr int kMostIfLong = 4;
    const std::int64_t most_items = std::int64_t{keys.schedule.slots} * key_heads * keys.group;
    int count = extent_.is_window() ? 1 : is_long() ? kMostIfLong : keys.group;
    while (count > 1 && (keys.group % count != 0 || most_items / count < device_.multiprocessors)) --count;
    return count;
  }

  /// Runs `pass` in so many slices of its queries.
  void launch_slices(PassArguments pass, int slices, std::size_t senders) const {
    void* const stream = execution_->stream;
    const int blocks = choice_.slice_tokens / kConstantRows;
    if (slices > 1) fill_zero(pass.most_blocks, sizeof *pass.most_blocks, stream);
    for (int slice = 0; slice < slices; ++slice) {
      pass.slice = {slice * blocks, (slice + 1) * blocks};
      if (slice > 0) fill_zero(pass.schedule.counter, sizeof(int), stream);
      if (pass.progress != nullptr) fill_zero(pass.progress, senders * sizeof(int), stream);
      if constexpr (kHasHopper) hopper::all_gradients(pass, device_.multiprocessors, stream);
    }
  }

  /// The most key heads that divide them all, and whose sums of dq stay within the limit; at least one.
  [[nodiscard]] int key_heads_at_once(const PassArguments& queries, int width) const {
    const std::int64_t bytes = std::int64_t{queries.schedule.slots} * queries.group * (width / 64 * sizeof(Share));
    int count = problem_.key_heads();
    while (count > 1 && (problem_.key_heads() % count != 0 || count * bytes > choice_.sum_bytes)) --count;
    return count;
  }

  void run_one_pass(const PassArguments& all_queries, const PassArguments& all_keys, bool deterministic) {
    const auto [key_width, value_width] = hopper::padded(problem_.key_dim(), problem_.value_dim());
    const int key_heads = key_heads_at_once(all_queries, key_width);
    const int heads = key_heads * all_keys.group;
    // In short documents a fixed order costs little more than clearing the sums.
    const bool is_ordered = deterministic || !is_long();
    const bool is_sliced = is_long() && std::min(extent_.most_queries, extent_.width) > 2 * choice_.slice_tokens;
    const int slices = is_sliced ? static_cast<int>((extent_.most_queries - 1) / choice_.slice_tokens) + 1 : 1;

    PassArguments pass = all_keys;
    pass.streamed_heads = is_ordered ? heads_of_an_item(all_keys, key_heads) : 1;
    if (is_sliced) pass.most_blocks = arena_.take<std::uint32_t>(1);
    const bool sums_keys = is_sliced || pass.streamed_heads < pass.group;
    if (sums_keys) {
      pass.sums[0] = take_sums(all_keys, key_heads, hopper::kTileRows, key_width);
      pass.sums[1] = take_sums(all_keys, key_heads, hopper::kTileRows, value_width);
      pass.accumulate = true;
    }
    pass.sums[2] = take_sums(all_queries, heads, kConstantRows, key_width);
    const std::size_t senders = static_cast<std::size_t>(pass.schedule.slots) * heads * kSenders;
    if (is_ordered) pass.progress = arena_.take<int>(senders);
    // In a fixed order the tiles of a head wait for each other, so several heads run side by side.
    const bool waits_most = is_ordered && pass.streamed_heads == 1 && !extent_.is_window();
    const int fewest_heads = waits_most && (key_width < 256 || !is_long()) ? 16 : 4;
    TileOrder& schedule = pass.schedule;
    schedule.key_heads = heads / pass.streamed_heads;
    schedule.section = std::min(std::max(schedule.section, fewest_heads), schedule.key_heads);

    for (int first = 0; live() && first < problem_.key_heads(); first += key_heads) {
      void* const stream = execution_->stream;
      if (first > 0) fill_zero(schedule.counter, sizeof(int), stream);
      for (int which = sums_keys ? 0 : 2; !is_ordered && which < 3; ++which) {
        const int slots = (which == 2 ? all_queries : all_keys).schedule.slots;
        fill_zero(pass.sums[which].shares, pass.sums[which].index(slots, 0, 0, 0) * sizeof(Share), stream);
      }
      launch_slices(some_heads(pass, Side::keys, first, key_heads), slices, senders);
      for (int which = 0; sums_keys && which < 2; ++which) {
        store_sums(some_heads(all_keys, Side::keys, first, key_heads), Side::keys, which, pass.sums[which], stream);
      }
      store_sums(some_heads(all_queries, Side::queries, first, key_heads), Side::queries, 0, pass.sums[2], stream);
    }
  }

  [[nodiscard]] int tokens(Side side) const {
    return static_cast<int>((side == Side::queries ? problem_.q : problem_.k).shape[0]);
  }

  void take_bands(Side side) {
    BandList& list = list_.bands[static_cast<int>(side)];
    if (problem_.cu_seqlens_q.present()) {
      list_.boundaries[0] = {integers_of(problem_.cu_seqlens_q), tokens(Side::queries)};
      list_.boundaries[1] = {integers_of(problem_.cu_seqlens_k), tokens(Side::keys)};
      list_.window = problem_.window;
      // The documents, and the padding on either side of them.
      list.count = checked_count(problem_.cu_seqlens_q.shape[0] + 1);
      return;
    }
    const std::vector<Band> bands = covering_bands(problem_, side);
    if (bands.size() <= 1) {
      list = {.single = bands.empty() ? Band{} : bands.front(), .count = 1};
      return;
    }
    Band* const uploaded = arena_.take<Band>(bands.size());
    if (live()) copy_from_host(uploaded, bands.data(), bands.size() * sizeof(Band), execution_->stream);
    list = {.uploaded = uploaded, .count = static_cast<int>(bands.size())};
  }

  [[nodiscard]] int checked_count(std::int64_t slots) const {
    if (slots > std::numeric_limits<int>::max() / 2 / problem_.heads()) {
      throw ValueError("varlen_attention: on a GPU, H * (N + tokens / 64) must be below 2^30, got " +
                       std::to_string(slots) + " * " + std::to_string(problem_.heads()));
    }
    return static_cast<int>(slots);
  }

  /// Lists one side's tiles, and fills in all but the tensors.
  PassArguments pass_of(Side side, int tile_rows) {
    const int slots = checked_count(std::int64_t{tokens(side)} / tile_rows + list_.bands[static_cast<int>(side)].count);
    list_.side = side;
    list_.tile_rows = tile_rows;
    list_.slots = slots;
    list_.tiles = arena_.take<WorkTile>(slots);
    list_.counters = arena_.take<int>(kCounters);
    if (live()) list_tiles(list_, execution_->stream);

    // The last section needs a few waves of items, for its short ones to even out its long ones.
    constexpr int kWaves = 3;
    const int group = problem_.heads() / problem_.key_heads();
    const int members = side == Side::queries ? group : 1;
    const int section = (kWaves * device_.multiprocessors - 1) / (slots * members) + 1;
    const TensorView& mask = problem_.mask;
    const int row_dim = side == Side::queries ? 1 : 2;
    return {.schedule = {list_.tiles, list_.counters, slots, problem_.key_heads(), members,
                         std::min(section, problem_.key_heads()), side == Side::queries},
            .scale = problem_.scale,
            .heads = problem_.heads(),
            .group = group,
            .streamed_heads = side == Side::queries ? 1 : group,
            .mask = {static_cast<const std::uint8_t*>(mask.data), mask.strides[0], mask.strides[row_dim],
                     mask.strides[3 - row_dim]}};
  }

  const AttentionProblem& problem_;
  const DeviceProperties& device_;
  const Family& family_;
  const Choice& choice_;
  Extent extent_;
  const Execution* execution_;
  Arena arena_;
  Staging staging_{arena_, execution_};
  ListArguments list_;
};

class Kernels final : public AttentionKernels {
 public:
  explicit Kernels(const Choice& choice) : choice_(choice) {}

  [[nodiscard]] std::size_t workspace_bytes(const AttentionForwardParams& params, int /*threads*/) const override {
    return Call(params.problem, choice_, nullptr).run(params);
  }
  [[nodiscard]] std::size_t workspace_bytes(const AttentionBackwardParams& params, int /*threads*/) const override {
    return Call(params.problem, choice_, nullptr).run(params);
  }

  void run(const AttentionForwardParams& params, const Execution& execution) const override {
    const DeviceGuard guard(params.problem.q.device.index);
    Call(params.problem, choice_, &execution).run(params);
  }
  void run(const AttentionBackwardParams& params, const Execution& execution) const override {
    const DeviceGuard guard(params.problem.q.device.index);
    Call(params.problem, choice_, &execution).run(params);
  }
  void run(const AttentionMerge& params, const Execution& execution) const override {
    const DeviceGuard guard(params.first.output.device.index);
    merge(params, execution.stream);
  }

 private:
  Choice choice_;
};

}  // namespace

std::unique_ptr<AttentionKernels> make_kernels(const Choice& choice) { return std::make_unique<Kernels>(choice); }

}  // namespace attention

const AttentionKernels& attention_kernels(KernelFamily family) {
  static const attention::Kernels fastest({KernelFamily::fastest});
  static const attention::Kernels general({KernelFamily::general});
  return family == KernelFamily::fastest ? fastest : general;
}

}  // namespace deltarelay::cuda
