// The tensors of each sparse pass, by the side that they belong to.
#pragma once

#include <cstdint>
#include <vector>

#include "interface/attention_kernels.h"
#include "interface/sparse_kernels.h"

namespace deltarelay::parallel {

/// It points into a pass's parameters. Any of the tensors may be absent.
struct SparseOperands {
  SparseDocuments* documents = nullptr;
  std::int64_t reach = kUnbounded;  ///< The most keys that a query works on.
  std::vector<TensorView*> query_inputs;
  std::vector<TensorView*> key_inputs;
  std::vector<TensorView*> query_results;
  std::vector<TensorView*> key_results;  ///< Gradients, which are sums over all queries.
};

inline SparseOperands operands_of(SelectionParams& params) {
  return {.documents = &params.documents,
          .query_inputs = {&params.indexer.q, &params.indexer.weights},
          .key_inputs = {&params.indexer.k},
          .query_results = {&params.indices, &params.row_max, &params.row_sum}};
}

inline SparseOperands operands_of(SparseAttentionProblem& problem) {
  return {.documents = &problem.documents,
          .reach = problem.indices.present() ? problem.indices.shape[1] * problem.documents.group_size : kUnbounded,
          .query_inputs = {&problem.q, &problem.indices},
          .key_inputs = {&problem.k, &problem.v}};
}

inline SparseOperands operands_of(SparseForwardParams& params) {
  SparseOperands operands = operands_of(params.problem);
  operands.query_results = {&params.result.output, &params.result.row_max, &params.result.row_sum};
  return operands;
}

inline SparseOperands operands_of(SparseBackwardParams& params) {
  SparseOperands operands = operands_of(params.problem);
  auto& [output, row_max, row_sum] = params.result;
  operands.query_inputs.insert(operands.query_inputs.end(), {&output, &row_max, &row_sum, &params.grad_output});
  operands.query_results = {&params.grad_q};
  operands.key_results = {&params.grad_k, &params.grad_v};
  return operands;
}

inline SparseOperands operands_of(IndexerLossProblem& problem) {
  SparseOperands operands = operands_of(problem.attention);
  operands.query_inputs.insert(operands.query_inputs.end(),
                               {&problem.indexer.q, &problem.indexer.weights, &problem.row_max, &problem.row_sum});
  operands.key_inputs.push_back(&problem.indexer.k);
  return operands;
}

inline SparseOperands operands_of(IndexerLossForwardParams& params) {
  SparseOperands operands = operands_of(params.problem);
  operands.query_results = {&params.loss, &params.statistics};
  return operands;
}

inline SparseOperands operands_of(IndexerLossBackwardParams& params) {
  SparseOperands operands = operands_of(params.problem);
  operands.query_inputs.insert(operands.query_inputs.end(), {&params.statistics, &params.grad_loss});
  operands.query_results = {&params.grad_q, &params.grad_weights};
  operands.key_results = {&params.grad_k};
  return operands;
}

}  // namespace deltarelay::parallel
