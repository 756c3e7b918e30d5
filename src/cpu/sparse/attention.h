// Attention of one query at a time on its chosen keys, which all the heads of a key head read together.
#pragma once

#include "cpu/sparse/choices.h"
#include "cpu/sparse/products.h"

namespace deltarelay::cpu::sparse::DELTARELAY_TARGET {

/// The keys of one query.
class KeyList {
 public:
  KeyList(const SparseAttentionProblem& problem, Arena& arena)
      : problem_(problem),
        most_groups_(clamp_to(problem.k.shape[0] / problem.documents.group_size + 1,
                              static_cast<int>(problem.indices.shape[1]))),
        groups_(arena.take<std::int32_t>(most_groups_)),
        rows_(arena.take<std::int32_t>(capacity())) {}

  [[nodiscard]] int capacity() const { return most_groups_ * problem_.documents.group_size; }
  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] Rows of(const Packed& packed) const { return chosen_rows(packed, key_head_, rows_, count_); }

  void choose(const Work& work, const Query& query) {
    const int groups = Choices(work, query, problem_.indices, false).next(groups_, most_groups_);
    count_ = list_keys(rows_, query, groups_, groups);
    key_head_ = work.key_head;
  }

 private:
  const SparseAttentionProblem& problem_;
  int most_groups_;
  std::int32_t* groups_;
  std::int32_t* rows_;
  int count_ = 0;
  int key_head_ = 0;
};

class Forward {
 public:
  Forward(const SparseForwardParams& params, Arena& arena)
      : problem_(params.problem),
        result_(params.result),
        list_(problem_, arena),
        q_(Rows::take(arena, kHeadBatch, problem_.key_dim())),
        output_(Rows::take(arena, kHeadBatch, problem_.value_dim())),
        scores_(Rows::take(arena, kHeadBatch, list_.capacity())) {}

  void run(const PackedKeys& keys, const Work& work, std::int64_t index) {
    const Query query = Query::of(work, index, problem_.documents.group_size);
    list_.choose(work, query);
    for_each_head_batch(problem_, work.key_head,
                        [&](int first, int heads) { attend(keys, query.token, first, heads); });
  }

 private:
  void attend(const PackedKeys& keys, std::int64_t token, int first, int heads) const {
    const Rows q = q_.first(heads);
    const Rows output = output_.first(heads);
    load_heads(q, problem_.q, token, first, problem_.scale);
    dot_products(scores_, q, list_.of(keys.k));
    Softmax softmax[kHeadBatch];
    for (int head = 0; head < heads; ++head) softmax[head] = Softmax::exponentiate(scores_[head], list_.count());
    output.clear();
    add_products(output, Factors::of(scores_), list_.of(keys.v));
    for (int head = 0; head < heads; ++head) {
      const auto [maximum, sum] = softmax[head];
      store_row(head_of(result_.output, token, first + head), output[head], sum == 0 ? 0 : 1 / sum);
      element(result_.row_max, token, first + head) = maximum;
      element(result_.row_sum, token, first + head) = sum;
    }
  }

  const SparseAttentionProblem& problem_;
  const AttentionResult& result_;
  KeyList list_;
  Rows q_;  ///< Scaled.
  Rows output_;
  Rows scores_;
};

class Backward {
 public:
  Backward(const SparseBackwardParams& params, Arena& arena)
      : params_(params),
        problem_(params.problem),
        list_(problem_, arena),
        q_(Rows::take(arena, kHeadBatch, problem_.key_dim())),
        grad_q_(Rows::take(arena, kHeadBatch, problem_.key_dim())),
        output_(Rows::take(arena, kHeadBatch, problem_.value_dim())),
        grad_output_(Rows::take(arena, kHeadBatch, problem_.value_dim())),
        weights_(Rows::take(arena, kHeadBatch, list_.capacity())),
        grad_scores_(Rows::take(arena, kHeadBatch, list_.capacity())) {}

  void run(const PackedKeys& keys, const Work& work, std::int64_t index) {
    const Query query = Query::of(work, index, problem_.documents.group_size);
    list_.choose(work, query);
    if (list_.count() == 0 && !work.for_queries) return;
    for_each_head_batch(problem_, work.key_head, [&](int first, int heads) {
      find_score_gradients(keys, query.token, first, heads);
      if (work.for_queries) write_query_gradients(keys, query.token, first, heads);
      if (!work.for_keys) return;
      add_products(list_.of(keys.grad_k), Factors::of(grad_scores_).transposed(), q_.first(heads));
      add_products(list_.of(keys.grad_v), Factors::of(weights_).transposed(), grad_output_.first(heads));
    });
  }

 private:
  /// dS = P * (dO V^T - dO . O)
  void find_score_gradients(const PackedKeys& keys, std::int64_t token, int first, int heads) const {
    const AttentionResult& result = params_.result;
    load_heads(q_.first(heads), problem_.q, token, first, problem_.scale);
    load_heads(output_.first(heads), result.output, token, first);
    load_heads(grad_output_.first(heads), params_.grad_output, token, first);
    dot_products(weights_, q_.first(heads), list_.of(keys.k));
    dot_products(grad_scores_, grad_output_.first(heads), list_.of(keys.v));
    for (int head = 0; head < heads; ++head) {
      const Softmax softmax{element(result.row_max, token, first + head), element(result.row_sum, token, first + head)};
      softmax.normalise(weights_[head], list_.count());
      Vector products{};
      for (int column = 0; column < output_.width; column += kLanes) {
        products = multiply_add(load(grad_output_[head] + column), load(output_[head] + column), products);
      }
      const float mean = sum_lanes(products);
      for (int key = 0; key < list_.count(); key += kLanes) {
        store(grad_scores_[head] + key, load(weights_[head] + key) * (load(grad_scores_[head] + key) - mean));
      }
    }
  }

  void write_query_gradients(const PackedKeys& keys, std::int64_t token, int first, int heads) const {
    const Rows grad_q = grad_q_.first(heads);
    grad_q.clear();
    add_products(grad_q, Factors::of(grad_scores_), list_.of(keys.k));
    for (int head = 0; head < heads; ++head) {
      store_row(head_of(params_.grad_q, token, first + head), grad_q[head], problem_.scale);
    }
  }

  const SparseBackwardParams& params_;
  const SparseAttentionProblem& problem_;
  KeyList list_;
  Rows q_;  ///< Scaled.
  Rows grad_q_;
  Rows output_;
  Rows grad_output_;
  Rows weights_;
  Rows grad_scores_;
};

}  // namespace deltarelay::cpu::sparse::DELTARELAY_TARGET
