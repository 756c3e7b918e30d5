// Lays out the memory of sparse attention's passes, and launches their kernels, slice by slice.
#include <algorithm>
#include <cstdint>

#include "core/arena.h"
#include "cuda/runtime.h"
#include "cuda/sparse/arguments.h"
#include "cuda/sparse/kernels.h"
#include "cuda/staging.h"
#include "interface/row_offsets.h"

namespace deltarelay::cuda {
namespace sparse {
namespace {

// Beyond `Choice::least_bytes`, for each key.
constexpr std::int64_t kSliceBytesPerKey = 1024;
constexpr std::int64_t kSumBytesPerKey = 4096;

constexpr int pitch_of(std::int64_t count) { return static_cast<int>(divide_up(count, 8) * 8); }

Elements elements_of(const TensorView& view) {
  if (!view.present()) return {};
  return {view.data, {view.strides[0], view.strides[1], view.strides[2]}, static_cast<int>(view.shape[2]), view.dtype};
}

/// One pass. Without an execution it launches nothing, and only measures its workspace.
class Call {
 public:
  Call(const SparseDocuments& documents, const TensorView& q, const TensorView& k, const TensorView& indices,
       const Choice& choice, const Execution* execution)
      : device_(device_properties(q.device.index)),
        choice_(choice),
        execution_(execution),
        arena_(execution == nullptr ? Buffer{} : execution->workspace),
        queries_(static_cast<int>(q.shape[0])),
        keys_(static_cast<int>(k.shape[0])),
        longest_(documents.cu_seqlens.present() ? keys_ : 0),
        choices_{.places = locate_queries(documents), .group_size = documents.group_size} {
    for (const SparseSegment& segment : documents.segments)
      longest_ = std::max(longest_, segment.position + segment.queries);
    if (!indices.present()) return;
    choices_.indices = static_cast<const std::int32_t*>(indices.data);
    std::copy_n(indices.strides.begin(), 2, choices_.strides);
    choices_.width = static_cast<int>(indices.shape[1]);
  }

  [[nodiscard]] std::size_t bytes() const { return arena_.bytes(); }

  void run(const SelectionParams& params) {
    const IndexerProblem& indexer = params.indexer;
    const Rows q = staging_.input(indexer.q);
    const Rows k = staging_.input(indexer.k.unsqueeze(1));
    const int size = slice_size(plane_bytes());
    Plane scores = take_plane(size);
    for_each_slice(size, [&](Interval slice) {
      scores.first_query = slice.begin;
      score({choices_.places, slice, choices_.group_size, q, k, elements_of(indexer.weights), indexer.scale, scores});
      select_best({choices_.places, slice, choices_.group_size, scores, params.best, params.tail,
                   elements_of(params.indices), elements_of(params.row_max), elements_of(params.row_sum)},
                  stream());
    });
  }

  void run(const SparseForwardParams& params) {
    WalkArguments walk = of_queries(params.problem.q, params.problem.k, params.problem.scale);
    walk.streamed[1] = staging_.input(params.problem.v);
    walk.result = elements_of(params.result.output);
    walk.row_max = elements_of(params.result.row_max);
    walk.row_sum = elements_of(params.result.row_sum);
    const int size = slice_size(query_list_bytes(Reach::visible));
    const QueryListArguments lists = take_query_lists(walk, Reach::visible, size);
    for_each_slice(size, [&](Interval slice) {
      list(lists, slice);
      attend(walk, device_.multiprocessors, stream());
    });
  }

  void run(const SparseBackwardParams& params) {
    const SparseAttentionProblem& problem = params.problem;
    WalkArguments queries = of_queries(problem.q, problem.k, problem.scale);
    queries.own[1] = staging_.input(params.grad_output);
    queries.streamed[1] = staging_.input(problem.v);
    queries.result = elements_of(params.grad_q);
    auto* const constants = arena_.take<RowConstants>(std::int64_t{queries_} * problem.heads());
    queries.constants = constants;
    if (live()) {
      compute_constants(
          {elements_of(params.result.output), elements_of(params.grad_output), elements_of(params.result.row_max),
           elements_of(params.result.row_sum), queries_, problem.heads(), constants},
          stream());
    }
    const int query_size = slice_size(query_list_bytes(Reach::visible));
    const QueryListArguments query_lists = take_query_lists(queries, Reach::visible, query_size);
    for_each_slice(query_size, [&](Interval slice) {
      list(query_lists, slice);
      attention_gradients(queries, Side::queries, device_.multiprocessors, stream());
    });

    WalkArguments keys = transposed(queries, 1);
    const int key_size = std::min(slice_size(key_list_bytes(Reach::visible)), kMostListedQueries);
    const KeyListArguments key_lists = take_key_lists(keys, Reach::visible, key_size);
    const std::int64_t head_bytes = std::int64_t{keys_} * (keys.own[0].width + keys.own[1].width) * 4;
    const int heads = static_cast<int>(std::clamp<std::int64_t>(
        allowance(kSumBytesPerKey) / std::max<std::int64_t>(head_bytes, 1), 1, problem.key_heads()));
    for (const int which : {0, 1}) keys.sums[which] = take_sums(heads, keys.own[which].width);
    for (int first = 0; live() && first < problem.key_heads(); first += heads) {
      keys.key_heads = {first, std::min(first + heads, problem.key_heads())};
      for (const Rows& sums : keys.sums) clear(sums);
      for_each_slice(key_size, [&](Interval slice) {
        list(key_lists, slice);
        attention_gradients(keys, Side::keys, device_.multiprocessors, stream());
      });
      for (const int which : {0, 1}) {
        store_sums({keys.sums[which].some_heads(0, keys.key_heads.size()),
                    elements_of(which == 0 ? params.grad_k : params.grad_v), first},
                   stream());
      }
    }
  }

  void run(const IndexerLossForwardParams& params) {
    LossTerms terms = take_terms(params.problem, slice_size(term_bytes()));
    terms.loss.statistics = elements_of(params.statistics);
    terms.loss.loss = elements_of(params.loss);
    for_each_slice(terms.size, [&](Interval slice) { compute(terms, slice); });
  }

  void run(const IndexerLossBackwardParams& params) {
    LossTerms terms = take_terms(params.problem,
                                 std::min(slice_size(term_bytes() + key_list_bytes(Reach::last)), kMostListedQueries));
    terms.loss.statistics = elements_of(params.statistics);
    terms.loss.grad_loss = elements_of(params.grad_loss);
    terms.indexer.result = elements_of(params.grad_q);
    terms.indexer.grad_weights = elements_of(params.grad_weights);
    WalkArguments keys = transposed(terms.indexer, choices_.group_size);
    const KeyListArguments key_lists = take_key_lists(keys, Reach::last, terms.size);
    keys.sums[0] = take_sums(1, keys.own[0].width);
    if (!live()) return;
    clear(keys.sums[0]);
    for_each_slice(terms.size, [&](Interval slice) {
      compute(terms, slice);
      indexer_gradients(terms.indexer, device_.multiprocessors, stream());
      keys.plane = terms.indexer.plane;
      list(key_lists, slice);
      indexer_gradients(keys, device_.multiprocessors, stream());
    });
    store_sums({keys.sums[0], elements_of(params.grad_k.unsqueeze(1))}, stream());
  }

 private:
  /// What both passes of the loss compute for a slice of `size` queries.
  struct LossTerms {
    int size;
    WalkArguments attention;
    WalkArguments indexer;
    QueryListArguments lists[2];
    LossArguments loss;
  };

  [[nodiscard]] bool live() const { return execution_ != nullptr; }
  [[nodiscard]] void* stream() const { return execution_->stream; }

  const Place* locate_queries(const SparseDocuments& documents) {
    const std::span<const SparseSegment> segments = documents.segments;
    LocateArguments arguments{.boundaries = integers_of(documents.cu_seqlens),
                              .count = static_cast<int>(segments.size()),
                              .queries = queries_,
                              .places = arena_.take<Place>(queries_)};
    if (documents.cu_seqlens.present()) arguments.count = static_cast<int>(documents.cu_seqlens.shape[0] - 1);
    if (segments.size() == 1) arguments.single = segments.front();
    if (segments.size() > 1) {
      auto* const uploaded = arena_.take<SparseSegment>(segments.size());
      if (live()) copy_from_host(uploaded, segments.data(), segments.size_bytes(), stream());
      arguments.uploaded = uploaded;
    }
    if (live()) locate(arguments, stream());
    return arguments.places;
  }

  /// At most 4 GiB, so that a slice's entries can be counted in 32 bits.
  [[nodiscard]] std::int64_t allowance(std::int64_t per_key) const {
    return std::min(std::max(choice_.least_bytes, per_key * keys_), std::int64_t{4} << 30);
  }

  /// Whole blocks of the scores where it can be.
  [[nodiscard]] int slice_size(std::int64_t bytes_per_query) const {
    constexpr int kStep = 128;
    const std::int64_t fitting = allowance(kSliceBytesPerKey) / std::max<std::int64_t>(bytes_per_query, 1);
    const std::int64_t size = std::min<std::int64_t>(fitting < kStep ? fitting : fitting / kStep * kStep, queries_);
    return static_cast<int>(std::clamp<std::int64_t>(size, 1, choice_.most_queries));
  }

  template <class Visitor>
  void for_each_slice(int size, Visitor visit) const {
    for (Interval slice; live() && slice.end < queries_;) {
      slice = {slice.end, slice.end + std::min(size, queries_ - slice.end)};
      visit(slice);
    }
  }

  [[nodiscard]] std::int64_t plane_bytes() const { return std::int64_t{4} * pitch_of(longest_ / choices_.group_size); }
  Plane take_plane(int size) {
    return {arena_.take<float>(size * plane_bytes() / 4), pitch_of(longest_ / choices_.group_size)};
  }

  void score(const ScoreArguments& arguments) const {
    if constexpr (kHasHopper) {
      if (choice_.family == KernelFamily::fastest && device_.major == 9 && arguments.q.dtype != DType::float32 &&
          hopper::takes_width(arguments.q.width)) {
        return hopper::compute_scores(arguments, stream());
      }
    }
    compute_scores(arguments, stream());
  }

  /// The most that one query names.
  [[nodiscard]] std::int64_t most_groups() const {
    const std::int64_t all = divide_up(longest_, choices_.group_size);
    return choices_.width == 0 ? all : std::min<std::int64_t>(choices_.width, all);
  }

  [[nodiscard]] std::int64_t query_list_bytes(Reach reach) const {
    return most_groups() * (reach == Reach::last ? 1 : choices_.group_size) * std::int64_t{sizeof(Entry)};
  }

  [[nodiscard]] std::int64_t key_tiles(Reach reach) const {
    return divide_up(keys_, std::int64_t{kOwnRows} * (reach == Reach::last ? choices_.group_size : 1));
  }

  [[nodiscard]] std::int64_t most_key_tiles(Reach reach) const {
    const std::int64_t per_group = reach == Reach::last ? 1 : divide_up(choices_.group_size - 1, kOwnRows) + 1;
    return std::min(most_groups() * per_group, key_tiles(reach));
  }

  [[nodiscard]] std::int64_t key_list_bytes(Reach reach) const {
    return 2 * key_tiles(reach) + most_key_tiles(reach) * std::int64_t{sizeof(Entry)};
  }

  Lists take_lists(std::int64_t items, std::int64_t entries) {
    return {arena_.take<Item>(items), static_cast<int>(items), arena_.take<Entry>(entries), arena_.take<Counters>(1)};
  }

  [[nodiscard]] Choices choices_of(Reach reach) const {
    Choices choices = choices_;
    choices.reach = reach;
    return choices;
  }

  QueryListArguments take_query_lists(WalkArguments& walk, Reach reach, int size) {
    const std::int64_t entries = query_list_bytes(reach) / std::int64_t{sizeof(Entry)};
    walk.lists = take_lists(size, size * entries);
    return {choices_of(reach), walk.lists, std::max(kOwnRows / walk.own_members.value(), 1), entries, walk.plane};
  }

  /// A tile has one item, and one more for each further document in it, which has a query in the slice.
  KeyListArguments take_key_lists(WalkArguments& walk, Reach reach, int size) {
    const std::int64_t tiles = key_tiles(reach);
    walk.lists = take_lists(tiles + size, size * most_key_tiles(reach));
    auto* const marks = arena_.take<std::uint16_t>(tiles * pitch_of(size));
    if (live()) fill_zero(marks, 2 * tiles * pitch_of(size), stream());
    return {choices_of(reach), walk.lists, marks, pitch_of(size), static_cast<int>(tiles)};
  }

  void list(QueryListArguments arguments, Interval slice) const {
    arguments.choices.slice = slice;
    arguments.cleared.first_query = slice.begin;
    list_for_queries(arguments, stream());
  }

  void list(KeyListArguments arguments, Interval slice) const {
    arguments.choices.slice = slice;
    list_for_keys(arguments, device_.multiprocessors, stream());
  }

  WalkArguments of_queries(const TensorView& q, const TensorView& k, float scale) {
    const int members = static_cast<int>(q.shape[1] / k.shape[1]);
    return {.own = {staging_.input(q)},
            .streamed = {staging_.input(k)},
            .own_members = Divisor(members),
            .parts = static_cast<int>(divide_up(members, kOwnRows)),
            .key_heads = {0, static_cast<int>(k.shape[1])},
            .scale = scale,
            .group_size = Divisor(choices_.group_size)};
  }

  static WalkArguments transposed(WalkArguments walk, int token_step) {
    std::ranges::swap(walk.own, walk.streamed);
    std::swap(walk.own_members, walk.streamed_members);
    walk.token_step = token_step;
    walk.parts = 1;
    return walk;
  }

  Rows take_sums(int heads, int width) {
    const std::int64_t stride = std::int64_t{heads} * width;
    return {arena_.take<float>(keys_ * stride), stride, width, keys_, heads, width};
  }

  void clear(const Rows& sums) const {
    fill_zero(sums.data, sums.tokens * sums.token_stride * sizeof(float), stream());
  }

  [[nodiscard]] std::int64_t term_bytes() const {
    return 2 * plane_bytes() + query_list_bytes(Reach::complete) + query_list_bytes(Reach::last);
  }

  LossTerms take_terms(const IndexerLossProblem& problem, int size) {
    LossTerms terms{size, of_queries(problem.attention.q, problem.attention.k, problem.attention.scale),
                    of_queries(problem.indexer.q, problem.indexer.k.unsqueeze(1), problem.indexer.scale)};
    terms.attention.row_max = elements_of(problem.row_max);
    terms.attention.row_sum = elements_of(problem.row_sum);
    terms.indexer.weights = elements_of(problem.indexer.weights);
    for (const int which : {0, 1}) {
      WalkArguments& walk = which == 0 ? terms.attention : terms.indexer;
      walk.plane = take_plane(size);
      terms.lists[which] = take_query_lists(walk, which == 0 ? Reach::complete : Reach::last, size);
      // A few waves of tasks, each of several steps.
      constexpr int kTasksPerMultiprocessor = 12;
      constexpr int kFewestEntries = 256;
      const QueryListArguments& lists = terms.lists[which];
      walk.chunks = static_cast<int>(std::min(
          divide_up(std::int64_t{kTasksPerMultiprocessor} * device_.multiprocessors * lists.queries_per_item, size),
          lists.entries_per_query / kFewestEntries + 1));
    }
    terms.loss.choices = choices_of(Reach::complete);
    return terms;
  }

  void compute(LossTerms& terms, Interval slice) const {
    for (const int which : {0, 1}) {
      WalkArguments& walk = which == 0 ? terms.attention : terms.indexer;
      walk.plane.first_query = slice.begin;
      list(terms.lists[which], slice);
      sum_over_heads(walk, device_.multiprocessors, stream());
    }
    terms.loss.choices.slice = slice;
    terms.loss.scores = terms.indexer.plane;
    terms.loss.masses = terms.attention.plane;
    compute_loss(terms.loss, stream());
  }

  const DeviceProperties& device_;
  const Choice& choice_;
  const Execution* execution_;
  Arena arena_;
  Staging staging_{arena_, execution_};
  int queries_;
  int keys_;
  std::int64_t longest_;  ///< The most keys that a query can have.
  Choices choices_;
};

/// What every pass has, in the form of attention's.
SparseAttentionProblem common(const SelectionParams& params) {
  return {.q = params.indexer.q, .k = params.indexer.k, .documents = params.documents};
}
SparseAttentionProblem common(const SparseForwardParams& params) { return params.problem; }
SparseAttentionProblem common(const SparseBackwardParams& params) { return params.problem; }
SparseAttentionProblem common(const IndexerLossForwardParams& params) { return params.problem.attention; }
SparseAttentionProblem common(const IndexerLossBackwardParams& params) { return params.problem.attention; }

template <class Params>
std::size_t run_pass(const Params& params, const Choice& choice, const Execution* execution) {
  const SparseAttentionProblem problem = common(params);
  Call call(problem.documents, problem.q, problem.k, problem.indices, choice, execution);
  call.run(params);
  return call.bytes();
}

template <KernelFamily kFamily, class Params>
const Kernel<Params> kKernel({kFamily});

template <KernelFamily kFamily>
SparseKernels kernels_of() {
  return {&kKernel<kFamily, SelectionParams>, &kKernel<kFamily, SparseForwardParams>,
          &kKernel<kFamily, SparseBackwardParams>, &kKernel<kFamily, IndexerLossForwardParams>,
          &kKernel<kFamily, IndexerLossBackwardParams>};
}

}  // namespace

template <class Params>
std::size_t Kernel<Params>::workspace_bytes(const Params& params, int /*threads*/) const {
  return run_pass(params, choice_, nullptr);
}

template <class Params>
void Kernel<Params>::run(const Params& params, const Execution& execution) const {
  const DeviceGuard guard(common(params).q.device.index);
  run_pass(params, choice_, &execution);
}

template class Kernel<SelectionParams>;
template class Kernel<SparseForwardParams>;
template class Kernel<SparseBackwardParams>;
template class Kernel<IndexerLossForwardParams>;
template class Kernel<IndexerLossBackwardParams>;

}  // namespace sparse

SparseKernels sparse_kernels(KernelFamily family) {
  return family == KernelFamily::fastest ? sparse::kernels_of<KernelFamily::fastest>()
                                         : sparse::kernels_of<KernelFamily::general>();
}

}  // namespace deltarelay::cuda
