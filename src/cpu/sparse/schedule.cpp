#include "cpu/sparse/schedule.h"

#include <algorithm>

namespace deltarelay::cpu::sparse {
namespace {

constexpr std::int64_t kBlockQueries = 32;

/// Later queries have more to do, so they come first.
void add_blocks(std::vector<Task>& tasks, const SparseSegment& segment, bool padding, int key_heads) {
  for (std::int64_t end = segment.queries; end > 0; end -= kBlockQueries) {
    const std::int64_t begin = std::max<std::int64_t>(end - kBlockQueries, 0);
    const SparseSegment block{segment.query_begin + begin, end - begin, segment.key_begin, segment.position + begin};
    for (int head = 0; head < key_heads; ++head) {
      tasks.push_back({{.queries = block, .padding = padding, .key_head = head, .for_keys = false}});
    }
  }
}

void add_padding(std::vector<Task>& tasks, std::span<const SparseSegment> segments, std::int64_t queries,
                 int key_heads) {
  std::int64_t covered = 0;
  for (const SparseSegment& segment : segments) {
    add_blocks(tasks, {covered, segment.query_begin - covered}, true, key_heads);
    covered = segment.query_begin + segment.queries;
  }
  add_blocks(tasks, {covered, queries - covered}, true, key_heads);
}

std::int64_t queries_in(std::span<const SparseSegment> segments) {
  std::int64_t count = 0;
  for (const SparseSegment& segment : segments) count += segment.queries;
  return count;
}

}  // namespace

std::vector<std::span<const SparseSegment>> by_document(std::span<const SparseSegment> segments) {
  std::vector<std::span<const SparseSegment>> documents;
  for (auto begin = segments.begin(); begin != segments.end(); begin = documents.back().end()) {
    documents.emplace_back(begin, std::find_if(begin, segments.end(), [&](const SparseSegment& each) {
                             return each.key_begin != begin->key_begin;
                           }));
  }
  return documents;
}

std::vector<Task> forward_tasks(std::span<const SparseSegment> segments, std::int64_t queries, int key_heads) {
  std::vector<Task> tasks;
  for (const SparseSegment& segment : segments) add_blocks(tasks, segment, false, key_heads);
  add_padding(tasks, segments, queries, key_heads);
  return tasks;
}

std::vector<Task> backward_tasks(std::span<const SparseSegment> segments, std::int64_t queries, int key_heads,
                                 int threads) {
  std::vector<std::span<const SparseSegment>> documents = by_document(segments);
  std::ranges::stable_sort(documents, std::greater(), queries_in);
  const std::int64_t total = queries_in(segments) * key_heads;
  std::vector<Task> tasks;
  std::vector<Task> blocks;
  for (const std::span<const SparseSegment> document : documents) {
    // Two passes take about one and a half times the work of one, which pays from a thread's share and a half on.
    const auto parts =
        static_cast<int>(std::max<std::int64_t>((2 * queries_in(document) * threads + total) / (2 * total), 1));
    for (int index = 0; index < parts * key_heads; ++index) {
      tasks.push_back(
          {{.key_head = index / parts, .for_queries = parts == 1, .part = index % parts, .parts = parts}, document});
    }
    if (parts == 1) continue;
    for (const SparseSegment& segment : document) add_blocks(blocks, segment, false, key_heads);
  }
  tasks.insert(tasks.end(), blocks.begin(), blocks.end());
  add_padding(tasks, segments, queries, key_heads);
  return tasks;
}

}  // namespace deltarelay::cpu::sparse
