// The indexer's scores of one query, for a batch of groups at a time.
#pragma once

#include "cpu/sparse/choices.h"
#include "cpu/sparse/products.h"

namespace deltarelay::cpu::sparse::DELTARELAY_TARGET {

inline constexpr int kGroupBatch = 64;
static_assert(kGroupBatch % kTile == 0);

class Scores {
 public:
  Scores(const IndexerProblem& indexer, Arena& arena)
      : indexer_(indexer),
        q_(Rows::take(arena, indexer.heads(), indexer.dim())),
        products_(Rows::take(arena, indexer.heads(), kGroupBatch)),
        weights_(arena.take<float>(padded(indexer.heads()))) {}

  void start(const Query& query) const {
    load_heads(q_, indexer_.q, query.token, 0, indexer_.scale);
    const TensorView& weights = indexer_.weights;
    if (weights.present()) return load_row(weights_, StridedRow::of(weights, query.token * weights.strides[0]));
    for (int head = 0; head < q_.count; ++head) weights_[head] = 1;
  }

  /// Scores the next batch of `choices` into `scores`. Returns false if there is none.
  bool next(float* scores, Choices& choices, const Query& query, const Packed& keys) {
    count_ = choices.next(groups_, kGroupBatch);
    for (int index = 0; index < count_; ++index) {
      rows_[index] = static_cast<std::int32_t>(query.indexer_row(groups_[index])) / query.group_size;
    }
    dot_products(products_, q_, of(keys));
    for (int head = 0; head < q_.count; ++head) pad(products_[head], count_, 0);
    for (int index = 0; index < count_; index += kLanes) {
      Vector sum{};
      for (int head = 0; head < q_.count; ++head) {
        const Vector product = load(products_[head] + index);
        sum = multiply_add(splat(weights_[head]), product < 0.0F ? Vector{} : product, sum);
      }
      store(scores + index, sum);
    }
    return count_ > 0;
  }

  [[nodiscard]] Rows q() const { return q_; }  ///< Scaled.
  [[nodiscard]] float weight(int head) const { return weights_[head]; }

  // Of the current batch.
  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] const std::int32_t* groups() const { return groups_; }
  [[nodiscard]] Rows of(const Packed& packed) const { return chosen_rows(packed, 0, rows_, count_); }
  /// By head and group, before the relu, and zero in the rest of the last tile.
  [[nodiscard]] Rows products() const { return products_; }

 private:
  const IndexerProblem& indexer_;
  Rows q_;
  Rows products_;
  float* weights_;
  std::int32_t groups_[kGroupBatch] = {};
  std::int32_t rows_[kGroupBatch] = {};
  int count_ = 0;
};

}  // namespace deltarelay::cpu::sparse::DELTARELAY_TARGET
