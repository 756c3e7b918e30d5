// Each pass converts the keys' side to float32, runs its tasks on the threads, and converts the keys' gradients back.
#include "cpu/sparse/kernels.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/arena.h"
#include "cpu/huge_pages.h"
#include "cpu/sparse/schedule.h"
#include "cpu/tables.h"
#include "cpu/thread_scratch.h"
#include "cpu/tiles.h"

namespace deltarelay::cpu {
namespace sparse {

DELTARELAY_DECLARE_TABLES(TargetKernels);

namespace {

/// A pass as the threading code sees it. The tensors are [rows, heads, size], and absent where it has none.
struct Outline {
  SparseDocuments documents;
  std::int64_t queries = 0;
  int key_heads = 1;  ///< That have tasks of their own.
  TensorView k;
  TensorView v;
  TensorView indexer_k;
  TensorView grad_k;  ///< The indexer's, if there is one.
  TensorView grad_v;
};

Outline outline_of(const SparseAttentionProblem& problem) {
  return {problem.documents, problem.q.shape[0], problem.key_heads(), problem.k, problem.v};
}

Outline outline_of(const IndexerLossProblem& problem) {
  return {.documents = problem.attention.documents,
          .queries = problem.indexer.q.shape[0],
          .k = problem.attention.k,
          .indexer_k = problem.indexer.k.unsqueeze(1)};
}

Outline outline_of(const SelectionParams& params) {
  return {
      .documents = params.documents, .queries = params.indexer.q.shape[0], .indexer_k = params.indexer.k.unsqueeze(1)};
}

Outline outline_of(const SparseForwardParams& params) { return outline_of(params.problem); }
Outline outline_of(const IndexerLossForwardParams& params) { return outline_of(params.problem); }

Outline outline_of(const SparseBackwardParams& params) {
  Outline outline = outline_of(params.problem);
  outline.grad_k = params.grad_k;
  outline.grad_v = params.grad_v;
  return outline;
}

Outline outline_of(const IndexerLossBackwardParams& params) {
  Outline outline = outline_of(params.problem);
  outline.grad_k = params.grad_k.unsqueeze(1);
  return outline;
}

/// The keys' side of one pass in the workspace.
class KeySide {
 public:
  KeySide(const TargetKernels& target, const Outline& outline, Arena& arena, int threads)
      : target_(target), outline_(outline), threads_(threads) {
    const int group_size = outline.documents.group_size;
    keys_.k = take(arena, outline.k, 1);
    keys_.v = take(arena, outline.v, 1);
    keys_.indexer_k = take(arena, outline.indexer_k, group_size);
    keys_.grad_k = take(arena, outline.grad_k, outline.indexer_k.present() ? group_size : 1);
    keys_.grad_v = take(arena, outline.grad_v, 1);
  }

  [[nodiscard]] const PackedKeys& keys() const { return keys_; }

  void pack() const {
    move(target_.pack, keys_.k, {{0, outline_.k}});
    move(target_.pack, keys_.v, {{0, outline_.v}});
    if (outline_.indexer_k.present()) move(target_.pack, keys_.indexer_k, group_ends(outline_.indexer_k));
    clear(keys_.grad_k, outline_.grad_k);
    clear(keys_.grad_v, outline_.grad_v);
  }

  void unpack() const {
    if (!outline_.grad_k.present()) return;
    const bool is_indexers = outline_.indexer_k.present();
    move(target_.unpack, is_indexers ? Packed{} : keys_.grad_k, {{0, outline_.grad_k}});
    if (is_indexers) move(target_.unpack, keys_.grad_k, group_ends(outline_.grad_k));
    move(target_.unpack, keys_.grad_v, {{0, outline_.grad_v}});
  }

 private:
  /// Rows of a tensor, and the first of their packed rows.
  struct Stretch {
    std::int64_t first;
    TensorView view;
  };

  static Packed take(Arena& arena, const TensorView& view, int rows_in_one) {
    if (!view.present()) return {};
    const std::int64_t rows = (view.shape[0] + rows_in_one - 1) / rows_in_one;
    const int width = tiles_for(static_cast<int>(view.shape[2])) * kTile;
    return {arena.take<float>(view.shape[1] * rows * width), rows, width};
  }

  static void clear(const Packed& sums, const TensorView& view) {
    if (sums.rows > 0) std::memset(sums.data, 0, sizeof(float) * view.shape[1] * sums.rows * sums.width);
  }

  /// The rows that end a group, for each document.
  [[nodiscard]] std::vector<Stretch> group_ends(const TensorView& view) const {
    const int size = outline_.documents.group_size;
    std::vector<Stretch> stretches;
    for (const std::span<const SparseSegment> document : by_document(outline_.documents.segments)) {
      const SparseSegment& last = document.back();
      const std::int64_t groups = (last.position + last.queries) / size;
      if (groups == 0) continue;
      const std::int64_t first = last.key_begin + size - 1;
      stretches.push_back({first / size, view.slice(0, first, first + groups)});
      stretches.back().view.strides[0] *= size;
    }
    return stretches;
  }

  void move(decltype(TargetKernels::pack) kernel, const Packed& packed, const std::vector<Stretch>& stretches) const {
    constexpr std::int64_t kBlockRows = 256;
    std::vector<Stretch> blocks;
    for (const auto& [first, view] : stretches) {
      for (std::int64_t row = 0; row < view.shape[0]; row += kBlockRows) {
        blocks.push_back({first + row, view.slice(0, row, std::min(row + kBlockRows, view.shape[0]))});
      }
    }
    parallel_for(std::ssize(blocks), threads_,
                 [&](std::int64_t index, int /*thread*/) { kernel(packed, blocks[index].first, blocks[index].view); });
  }

  const TargetKernels& target_;
  const Outline& outline_;
  int threads_;
  PackedKeys keys_;
};

/// Returns the bytes of the workspace. Without `run` it does nothing else.
std::size_t run_pass(const TargetKernels& target, const Outline& outline, std::size_t scratch_bytes,
                     const Execution& execution,
                     const std::function<void(const PackedKeys&, const Work&, Buffer)>& run) {
  Arena arena(execution.workspace);
  const ThreadScratch scratch(arena, scratch_bytes, execution.threads);
  const KeySide side(target, outline, arena, scratch.threads());
  if (!run) return arena.bytes();

  const std::span<const SparseSegment> segments = outline.documents.segments;
  const std::vector<Task> tasks = outline.grad_k.present()
                                      ? backward_tasks(segments, outline.queries, outline.key_heads, scratch.threads())
                                      : forward_tasks(segments, outline.queries, outline.key_heads);
  prefer_huge_pages(execution.workspace);
  side.pack();
  scratch.run(tasks, [&](Task task, Buffer memory) {
    if (task.in_turn.empty()) run(side.keys(), task.work, memory);
    for (const SparseSegment& segment : task.in_turn) {
      task.work.queries = segment;
      run(side.keys(), task.work, memory);
    }
  });
  side.unpack();
  return arena.bytes();
}

template <class Params>
class Threaded final : public SparseKernel<Params> {
 public:
  Threaded(const TargetKernels& target, const Pass<Params>& pass) : target_(target), pass_(pass) {}

  [[nodiscard]] std::size_t workspace_bytes(const Params& params, int threads) const override {
    return run_pass(target_, outline_of(params), pass_.scratch_bytes(params), {.threads = threads}, {});
  }

  void run(const Params& params, const Execution& execution) const override {
    run_pass(target_, outline_of(params), pass_.scratch_bytes(params), execution,
             [&](const PackedKeys& keys, const Work& work, Buffer scratch) { pass_.run(params, keys, work, scratch); });
  }

 private:
  const TargetKernels& target_;
  const Pass<Params>& pass_;
};

struct Kernels {
  explicit Kernels(const TargetKernels& target)
      : selection(target, target.selection),
        forward(target, target.forward),
        backward(target, target.backward),
        loss_forward(target, target.loss_forward),
        loss_backward(target, target.loss_backward) {}

  Threaded<SelectionParams> selection;
  Threaded<SparseForwardParams> forward;
  Threaded<SparseBackwardParams> backward;
  Threaded<IndexerLossForwardParams> loss_forward;
  Threaded<IndexerLossBackwardParams> loss_backward;
};

}  // namespace
}  // namespace sparse

SparseKernels sparse_kernels(InstructionSet instruction_set) {
  const auto& all = kernels_for<sparse::Kernels, sparse::kTables>(instruction_set);
  return {&all.selection, &all.forward, &all.backward, &all.loss_forward, &all.loss_backward};
}

}  // namespace deltarelay::cpu
