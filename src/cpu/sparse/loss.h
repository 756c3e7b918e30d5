// The indexer's loss, one query at a time. With attention's weight P on each group, and Z their sum,
//
//   loss = sum of P (log P - I) / Z - log Z + logsumexp(I)
#pragma once

#include "cpu/sparse/scores.h"

namespace deltarelay::cpu::sparse::DELTARELAY_TARGET {

/// I and P of one query, for a batch of groups at a time.
class ScoresAndTargets {
 public:
  ScoresAndTargets(const IndexerLossProblem& problem, Arena& arena)
      : problem_(problem),
        attention_(problem.attention),
        batch_(problem.indexer, arena),
        q_(Rows::take(arena, attention_.heads(), attention_.key_dim())),
        weights_(Rows::take(arena, kHeadBatch, batch_keys())),
        by_key_(Rows::take(arena, 1, batch_keys())),
        rows_(arena.take<std::int32_t>(batch_keys())) {}

  /// Calls `visit(batch, I, P)`, which may overwrite the three.
  template <class Visit>
  void for_each_batch(const PackedKeys& keys, const Work& work, const Query& query, Visit visit) {
    Choices choices(work, query, attention_.indices, true);
    batch_.start(query);
    load_heads(q_, attention_.q, query.token, 0, attention_.scale);
    float scores[kGroupBatch];
    float targets[kGroupBatch];
    while (batch_.next(scores, choices, query, keys.indexer_k)) {
      find_targets(targets, keys.k, query);
      visit(batch_, scores, targets);
    }
  }

 private:
  [[nodiscard]] int batch_keys() const { return kGroupBatch * attention_.documents.group_size; }

  void find_targets(float* targets, const Packed& k, const Query& query) const {
    const int count = list_keys(rows_, query, batch_.groups(), batch_.count());
    float* const sums = by_key_[0];
    by_key_.clear();
    for (int key_head = 0; key_head < attention_.key_heads(); ++key_head) {
      for_each_head_batch(attention_, key_head, [&](int first, int heads) {
        dot_products(weights_, {q_[first], q_.width, heads}, chosen_rows(k, key_head, rows_, count));
        for (int head = 0; head < heads; ++head) {
          const Softmax softmax{element(problem_.row_max, query.token, first + head),
                                element(problem_.row_sum, query.token, first + head)};
          softmax.normalise(weights_[head], count);
          for (int key = 0; key < count; key += kLanes)
            store(sums + key, load(sums + key) + load(weights_[head] + key));
        }
      });
    }
    for (int group = 0; group < batch_.count(); ++group) {
      targets[group] = 0;
      for (int key = 0; key < query.group_size; ++key) targets[group] += sums[group * query.group_size + key];
    }
    pad(targets, batch_.count(), 0);
  }

  const IndexerLossProblem& problem_;
  const SparseAttentionProblem& attention_;
  Scores batch_;
  Rows q_;  ///< Attention's, scaled.
  Rows weights_;
  Rows by_key_;
  std::int32_t* rows_;
};

class LossForward {
 public:
  LossForward(const IndexerLossForwardParams& params, Arena& arena) : params_(params), terms_(params.problem, arena) {}

  void run(const PackedKeys& keys, const Work& work, std::int64_t index) {
    const Query query = Query::of(work, index, params_.problem.attention.documents.group_size);
    Softmax softmax;
    double mass = 0;
    double sum = 0;
    terms_.for_each_batch(keys, work, query, [&](const Scores& batch, float* scores, const float* targets) {
      for (int group = 0; group < batch.count(); ++group) {
        const double target = targets[group];
        mass += target;
        if (target != 0) sum += target * (__builtin_log(target) - scores[group]);
      }
      softmax = softmax.with(Softmax::exponentiate(scores, batch.count()));
    });
    const double loss = mass == 0 ? 0 : sum / mass + softmax.maximum + __builtin_log(softmax.sum / mass);
    element(params_.loss, query.token) = static_cast<float>(loss);
    element(params_.statistics, query.token, 0) = softmax.maximum;
    element(params_.statistics, query.token, 1) = softmax.sum;
    element(params_.statistics, query.token, 2) = static_cast<float>(mass);
  }

 private:
  const IndexerLossForwardParams& params_;
  ScoresAndTargets terms_;
};

class LossBackward {
 public:
  LossBackward(const IndexerLossBackwardParams& params, Arena& arena)
      : params_(params),
        indexer_(params.problem.indexer),
        terms_(params.problem, arena),
        grad_q_(Rows::take(arena, indexer_.heads(), indexer_.dim())),
        grad_weights_(Rows::take(arena, 1, indexer_.heads())) {}

  void run(const PackedKeys& keys, const Work& work, std::int64_t index) {
    const Query query = Query::of(work, index, params_.problem.attention.documents.group_size);
    const Softmax softmax{element(params_.statistics, query.token, 0), element(params_.statistics, query.token, 1)};
    const float mass = element(params_.statistics, query.token, 2);
    const float grad_loss = element(params_.grad_loss, query.token);
    grad_q_.clear();
    grad_weights_.clear();
    const auto add_batch = [&](const Scores& batch, float* scores, const float* targets) {
      softmax.normalise(scores, batch.count());
      for (int group = 0; group < batch.count(); group += kLanes) {
        store(scores + group, (load(scores + group) - load(targets + group) / mass) * grad_loss);
      }
      pass_through_relu(batch, scores);
      if (work.for_queries) add_products(grad_q_, Factors::of(batch.products()), batch.of(keys.indexer_k));
      if (work.for_keys) add_products(batch.of(keys.grad_k), Factors::of(batch.products()).transposed(), batch.q());
    };
    if (mass != 0) terms_.for_each_batch(keys, work, query, add_batch);
    if (work.for_queries) write_query_gradients(query.token);
  }

 private:
  /// Adds to the weights' gradients, and replaces the products by theirs.
  void pass_through_relu(const Scores& batch, const float* grad_scores) const {
    for (int head = 0; head < indexer_.heads(); ++head) {
      float* const products = batch.products()[head];
      Vector sum{};
      for (int group = 0; group < batch.count(); group += kLanes) {
        const Vector product = load(products + group);
        const Vector passed = product <= 0.0F ? Vector{} : load(grad_scores + group);
        sum = multiply_add(passed, product, sum);
        store(products + group, passed * batch.weight(head));
      }
      grad_weights_[0][head] += sum_lanes(sum);
    }
  }

  void write_query_gradients(std::int64_t token) const {
    for (int head = 0; head < indexer_.heads(); ++head) {
      store_row(head_of(params_.grad_q, token, head), grad_q_[head], indexer_.scale);
    }
    const TensorView& weights = params_.grad_weights;
    if (weights.present()) store_row(StridedRow::of(weights, token * weights.strides[0]), grad_weights_[0]);
  }

  const IndexerLossBackwardParams& params_;
  const IndexerProblem& indexer_;
  ScoresAndTargets terms_;
  Rows grad_q_;
  Rows grad_weights_;
};

}  // namespace deltarelay::cpu::sparse::DELTARELAY_TARGET
