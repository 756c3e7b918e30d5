// Cuts attention into tasks and hands them to the threads. No cut reorders a sum, so the threads change no bit.
#include "cpu/attention/kernels.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <vector>

#include "core/arena.h"
#include "cpu/attention/tasks.h"
#include "cpu/huge_pages.h"
#include "cpu/tables.h"
#include "cpu/thread_scratch.h"
#include "cpu/tiles.h"

namespace deltarelay::cpu {
namespace attention {

DELTARELAY_DECLARE_TABLES(TargetKernels);

namespace {

/// The tokens of a task: as many as leave several tasks for each thread.
int task_span(std::int64_t tokens, int heads, int threads) {
  constexpr int kTasksPerThread = 4;
  int span = kTaskBlocks * kBlockTokens;
  while (span > kBlockTokens && threads > 1 && tokens * heads / span < std::int64_t{kTasksPerThread} * threads)
    span /= 2;
  return span;
}

/// For head 0, the longest first.
std::vector<QueryTask> query_tasks(const AttentionProblem& problem, int threads) {
  const int span = task_span(problem.q.shape[0], problem.heads(), threads);
  std::vector<QueryTask> tasks;
  for (const Band& band : covering_bands(problem, Side::queries)) {
    for (int row = 0; row < band.rows; row += span) tasks.push_back({band, {row, std::min(row + span, band.rows)}});
  }
  std::ranges::sort(tasks, std::greater(), [](const QueryTask& task) {
    return std::int64_t{task.rows.size()} * task.band.columns_of(task.rows).size();
  });
  return tasks;
}

/// The tasks of a backward for key head 0, and the memory that they share.
struct BackwardPlan {
  float* row_dots;
  std::vector<KeyTask> tasks;

  BackwardPlan(const AttentionProblem& problem, int threads, Arena& arena)
      : row_dots(arena.take<float>(problem.q.shape[0] * problem.heads())) {
    const int span = task_span(problem.k.shape[0], problem.key_heads(), threads);
    const std::size_t heads = problem.heads();
    for (const Band& band : covering_bands(problem, Side::keys)) {
      KeyTask task{.band = band, .span = span};
      if (band.rows > span) {
        task.query_sums =
            arena.take<float>(heads * tiles_for(band.columns) * tiles_for(problem.key_dim()) * kTile * kTile);
        task.turns = arena.take<int>(heads * blocks_for(band.columns));
        if (task.turns != nullptr) std::memset(task.turns, 0, heads * blocks_for(band.columns) * sizeof(int));
      }
      for (; task.index * span < band.rows; ++task.index) tasks.push_back(task);
    }
    // Tasks that wait for each other are then far apart, and under a causal mask the longest come first.
    std::ranges::stable_sort(tasks, {}, &KeyTask::index);
  }
};

class Kernels final : public AttentionKernels {
 public:
  explicit Kernels(const TargetKernels& target) : target_(target) {}

  [[nodiscard]] std::size_t workspace_bytes(const AttentionForwardParams& params, int threads) const override {
    Arena arena;
    const ThreadScratch scratch(arena, target_.forward_scratch_bytes(params.problem), threads);
    return arena.bytes();
  }

  [[nodiscard]] std::size_t workspace_bytes(const AttentionBackwardParams& params, int threads) const override {
    Arena arena;
    const ThreadScratch scratch(arena, target_.backward_scratch_bytes(params.problem), threads);
    const BackwardPlan plan(params.problem, thread_count(threads), arena);
    return arena.bytes();
  }

  void run(const AttentionForwardParams& params, const Execution& execution) const override {
    const int threads = thread_count(execution.threads);
    Arena arena(execution.workspace);
    const ThreadScratch scratch(arena, target_.forward_scratch_bytes(params.problem), threads);
    prefer_huge_pages(params.result.output);
    for_each_query_task(params.problem, threads,
                        [&](const QueryTask& task, int thread) { target_.forward(params, task, scratch.of(thread)); });
  }

  void run(const AttentionBackwardParams& params, const Execution& execution) const override {
    const int threads = thread_count(execution.threads);
    prefer_huge_pages(execution.workspace);
    for (const TensorView& gradient : {params.grad_q, params.grad_k, params.grad_v}) prefer_huge_pages(gradient);
    Arena arena(execution.workspace);
    const ThreadScratch scratch(arena, target_.backward_scratch_bytes(params.problem), threads);
    const BackwardPlan plan(params.problem, threads, arena);
    for_each_query_task(params.problem, threads, [&](const QueryTask& task, int thread) {
      target_.prepare_backward(params, task, plan.row_dots, scratch.of(thread));
    });

    // Tasks are drawn here, since one may wait for an earlier one and OpenMP promises no order.
    const int key_heads = params.problem.key_heads();
    const std::int64_t count = std::ssize(plan.tasks) * key_heads;
    std::atomic<std::int64_t> next = 0;
    parallel_for(std::min<std::int64_t>(count, threads), threads, [&](std::int64_t /*index*/, int thread) {
      for (std::int64_t index = next++; index < count; index = next++) {
        KeyTask task = plan.tasks[index / key_heads];
        task.key_head = static_cast<int>(index % key_heads);
        target_.backward(params, task, plan.row_dots, scratch.of(thread));
      }
    });
  }

  void run(const AttentionMerge& params, const Execution& execution) const override {
    const std::int64_t tokens = params.first.output.shape[0];
    parallel_for((tokens + kTile - 1) / kTile, thread_count(execution.threads), [&](std::int64_t tile, int /*thread*/) {
      const int rows = static_cast<int>(std::min<std::int64_t>(kTile, tokens - tile * kTile));
      for (std::int64_t head = 0; head < params.first.output.shape[1]; ++head) {
        target_.merge(params, tile * kTile, rows, head);
      }
    });
  }

 private:
  template <class Work>
  static void for_each_query_task(const AttentionProblem& problem, int threads, Work work) {
    const std::vector<QueryTask> tasks = query_tasks(problem, threads);
    const int heads = problem.heads();
    parallel_for(std::ssize(tasks) * heads, threads, [&](std::int64_t index, int thread) {
      QueryTask task = tasks[index / heads];
      task.head = static_cast<int>(index % heads);
      work(task, thread);
    });
  }

  const TargetKernels& target_;
};

}  // namespace

std::unique_ptr<AttentionKernels> threaded(const TargetKernels& target) { return std::make_unique<Kernels>(target); }

}  // namespace attention

const AttentionKernels& attention_kernels(InstructionSet instruction_set) {
  return kernels_for<attention::Kernels, attention::kTables>(instruction_set);
}

}  // namespace deltarelay::cpu
