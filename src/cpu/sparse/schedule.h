// Cuts a sparse pass into tasks. No cut reorders a sum, so the threads change no bit.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cpu/sparse/tasks.h"

namespace deltarelay::cpu::sparse {

/// `work` on its own queries, or on each of `in_turn` in their place.
struct Task {
  Work work;
  std::span<const SparseSegment> in_turn;
};

/// The segments that share their keys, for each document.
std::vector<std::span<const SparseSegment>> by_document(std::span<const SparseSegment> segments);

/// Covers all `queries` rows with each of so many key heads.
std::vector<Task> forward_tasks(std::span<const SparseSegment> segments, std::int64_t queries, int key_heads);

/// Only one task adds to a key's gradient, in the order of the queries. A document that is too much for one thread
/// takes two passes: one in blocks of queries, and one in parts of its groups.
std::vector<Task> backward_tasks(std::span<const SparseSegment> segments, std::int64_t queries, int key_heads,
                                 int threads);

}  // namespace deltarelay::cpu::sparse
