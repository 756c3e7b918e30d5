// Hands tiles of rows to the threads.
#include "cpu/logprobs/kernels.h"

#include "cpu/huge_pages.h"
#include "cpu/logprobs/rows.h"
#include "cpu/row_tiles.h"
#include "cpu/tables.h"

namespace deltarelay::cpu {
namespace logprobs {

DELTARELAY_DECLARE_TABLES(RowKernels);

namespace {

class Kernels final : public LogprobsKernels {
 public:
  explicit Kernels(const RowKernels& kernels) : kernels_(kernels) {}

  [[nodiscard]] std::size_t workspace_bytes(const LogprobsForward& /*call*/) const override { return 0; }

  void run(const LogprobsForward& call, const Execution& execution) const override {
    const auto rows = rows_of(call);
    RowTiles(call.inputs.logits).for_each_row(execution.threads, [&](std::int64_t /*tile*/, std::int64_t row) {
      const auto [logits, targets, logsumexp, output] = rows[row];
      const std::int64_t target = target_at(call.inputs, targets);
      Logsumexp parts;
      static_cast<float*>(call.output.data)[output] =
          target < 0 ? 0 : kernels_.forward(StridedRow::of(call.inputs.logits, logits), target, parts);
      parts.store(call.logsumexp, logsumexp);
    });
  }

  void run(const LogprobsBackward& call, const Execution& execution) const override {
    prefer_huge_pages(call.grad_logits);
    const auto rows = rows_of(call);
    RowTiles(call.inputs.logits).for_each_row(execution.threads, [&](std::int64_t /*tile*/, std::int64_t row) {
      const auto [logits, targets, logsumexp, grad_output, grad_logits] = rows[row];
      kernels_.backward(StridedRow::of(call.inputs.logits, logits), target_at(call.inputs, targets),
                        Logsumexp::load(call.logsumexp, logsumexp),
                        static_cast<const float*>(call.grad_output.data)[grad_output],
                        StridedRow::of(call.grad_logits, grad_logits));
    });
  }

 private:
  const RowKernels& kernels_;
};

}  // namespace
}  // namespace logprobs

const LogprobsKernels& logprobs_kernels(InstructionSet instruction_set) {
  return kernels_for<logprobs::Kernels, logprobs::kTables>(instruction_set);
}

}  // namespace deltarelay::cpu
