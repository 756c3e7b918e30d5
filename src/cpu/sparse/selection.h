// Selection holds one query's scores at a time. It finds the lowest that is chosen, and then lists the groups in order.
#pragma once

#include <algorithm>

#include "cpu/sparse/scores.h"

namespace deltarelay::cpu::sparse::DELTARELAY_TARGET {

/// Orders as a score does, and gives NaN a place too.
enum class Order : std::int32_t {};

inline Order order_of(float score) {
  const auto bits = bits_as<std::int32_t>(score);
  return Order{bits < 0 ? -(bits & INT32_MAX) : bits};
}

class Selection {
 public:
  Selection(const SelectionParams& params, Arena& arena)
      : params_(params),
        batch_(params.indexer, arena),
        scores_(arena.take<float>(padded(most_groups()))),
        orders_(arena.take<Order>(most_groups())) {}

  void run(const PackedKeys& keys, const Work& work, std::int64_t index) {
    const Query query = Query::of(work, index, params_.documents.group_size);
    const TensorView all_groups;
    Choices choices(work, query, all_groups, true);
    int count = 0;
    batch_.start(query);
    while (batch_.next(scores_ + count, choices, query, keys.indexer_k)) count += batch_.count();

    int column = write_best(query.token, count);
    if (params_.tail && !work.padding && query.has_tail()) index_at(query.token, column++) = count;
    while (column < params_.indices.shape[1]) index_at(query.token, column++) = kNoGroup;
    if (!params_.row_max.present()) return;
    const Softmax softmax = Softmax::exponentiate(scores_, count);
    element(params_.row_max, query.token) = softmax.maximum;
    element(params_.row_sum, query.token) = softmax.sum;
  }

 private:
  [[nodiscard]] std::int64_t most_groups() const { return params_.indexer.k.shape[0] / params_.documents.group_size; }

  [[nodiscard]] std::int32_t& index_at(std::int64_t token, int column) const {
    return element<std::int32_t>(params_.indices, token, column);
  }

  /// Returns how many it has written.
  [[nodiscard]] int write_best(std::int64_t token, int count) const {
    const int chosen = clamp_to(count, params_.best);
    if (chosen == 0) return 0;
    for (int group = 0; group < count; ++group) orders_[group] = order_of(scores_[group]);
    Order* const lowest = orders_ + count - chosen;
    std::nth_element(orders_, lowest, orders_ + count);
    auto ties = std::count(lowest, orders_ + count, *lowest);
    int column = 0;
    for (int group = 0; group < count; ++group) {
      const Order order = order_of(scores_[group]);
      if (order > *lowest || (order == *lowest && ties-- > 0)) index_at(token, column++) = group;
    }
    return chosen;
  }

  const SelectionParams& params_;
  Scores batch_;
  float* scores_;
  Order* orders_;
};

}  // namespace deltarelay::cpu::sparse::DELTARELAY_TARGET
