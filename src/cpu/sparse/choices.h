// A query's groups, and the rows of their keys.
#pragma once

#include <cstdint>

#include "cpu/sparse/rows.h"

namespace deltarelay::cpu::sparse::DELTARELAY_TARGET {

/// Attention's heads are taken so many at a time.
inline constexpr int kHeadBatch = 16;

/// The `index`-th query of some work.
struct Query : SparseQuery {
  std::int64_t token = 0;

  static Query of(const Work& work, std::int64_t index, int group_size) {
    const SparseSegment& queries = work.queries;
    return {{queries.key_begin, static_cast<int>(queries.position + index), group_size}, queries.query_begin + index};
  }
};

/// Hands out the groups of a query that some work covers: those that `indices` names, or without any all.
class Choices {
 public:
  Choices(const Work& work, const Query& query, const TensorView& indices, bool only_complete)
      : work_(work), query_(query), indices_(indices), only_complete_(only_complete) {
    if (!work.padding) end_ = indices.present() ? static_cast<int>(indices.shape[1]) : query.complete_groups();
  }

  /// Lists up to `most` more, and returns how many.
  int next(std::int32_t* groups, int most) {
    int count = 0;
    for (; count < most && column_ < end_; ++column_) {
      const std::int32_t group = indices_.present() ? element<std::int32_t>(indices_, query_.token, column_) : column_;
      const bool counts = only_complete_ ? query_.scores(group) : query_.sees(group);
      if (counts && (work_.parts == 1 || group % work_.parts == work_.part)) groups[count++] = group;
    }
    return count;
  }

 private:
  const Work& work_;
  const Query& query_;
  const TensorView& indices_;
  bool only_complete_;
  int column_ = 0;
  int end_ = 0;
};

/// Lists the rows of the keys that a query sees in some groups, and returns how many.
inline int list_keys(std::int32_t* rows, const Query& query, const std::int32_t* groups, int count) {
  int listed = 0;
  for (int index = 0; index < count; ++index) {
    const auto first = static_cast<std::int32_t>(query.first_row(groups[index]));
    const int visible = query.visible_keys(groups[index]);
    for (int key = 0; key < visible; ++key) rows[listed++] = first + key;
  }
  return listed;
}

inline Rows chosen_rows(const Packed& packed, int head, const std::int32_t* rows, int count) {
  return {packed.row(head, 0), packed.width, count, rows};
}

/// Calls `visit(first head, count)` on batches of the query heads that read one key head.
template <class Visit>
DELTARELAY_INLINE void for_each_head_batch(const SparseAttentionProblem& problem, int key_head, Visit visit) {
  const int readers = problem.heads() / problem.key_heads();
  for (int first = 0; first < readers; first += kHeadBatch) {
    visit(key_head * readers + first, clamp_to(readers - first, kHeadBatch));
  }
}

}  // namespace deltarelay::cpu::sparse::DELTARELAY_TARGET
