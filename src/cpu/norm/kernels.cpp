// Hands tiles of rows to the threads.
#include "cpu/norm/kernels.h"

#include <algorithm>

#include "cpu/huge_pages.h"
#include "cpu/norm/rows.h"
#include "cpu/row_tiles.h"
#include "cpu/tables.h"
#include "cpu/tiles.h"

namespace deltarelay::cpu {
namespace norm {

DELTARELAY_DECLARE_TABLES(RowKernels);

namespace {

/// The workspace is arrays of so many floats: the weight, and then each tile's share of its gradient.
std::int64_t padded_size(const GatedNormInputs& inputs) { return divide_up(column_count(inputs.x), kTile) * kTile; }

RowInputs row_inputs(const GatedNormInputs& inputs, std::int64_t x, std::int64_t gate, const float* weight) {
  return {StridedRow::of(inputs.x, x), StridedRow::of(inputs.gate, gate), weight, inputs.eps,
          inputs.activation == NormActivation::silu};
}

class Kernels final : public NormKernels {
 public:
  explicit Kernels(const RowKernels& kernels) : kernels_(kernels) {}

  [[nodiscard]] std::size_t workspace_bytes(const GatedNormForward& call) const override {
    return padded_size(call.inputs) * sizeof(float);
  }

  [[nodiscard]] std::size_t workspace_bytes(const GatedNormBackward& call) const override {
    const std::int64_t shares = call.grad_weight.present() ? RowTiles(call.inputs.x).count() : 0;
    return (1 + shares) * padded_size(call.inputs) * sizeof(float);
  }

  void run(const GatedNormForward& call, const Execution& execution) const override {
    auto* const weight = static_cast<float*>(execution.workspace.data);
    kernels_.widen(weight, StridedRow::of(call.inputs.weight));
    prefer_huge_pages(call.output);
    const auto rows = rows_of(call);
    RowTiles(call.inputs.x).for_each_row(execution.threads, [&](std::int64_t /*tile*/, std::int64_t row) {
      const auto [x, gate, output] = rows[row];
      kernels_.forward(row_inputs(call.inputs, x, gate, weight), StridedRow::of(call.output, output));
    });
  }

  void run(const GatedNormBackward& call, const Execution& execution) const override {
    const RowTiles tiles(call.inputs.x);
    const std::int64_t padded = padded_size(call.inputs);
    auto* const weight = static_cast<float*>(execution.workspace.data);
    float* const shares = call.grad_weight.present() ? weight + padded : nullptr;
    kernels_.widen(weight, StridedRow::of(call.inputs.weight));
    if (shares != nullptr) std::fill_n(shares, tiles.count() * padded, 0.0F);
    prefer_huge_pages(call.grad_x);
    prefer_huge_pages(call.grad_gate);
    const auto rows = rows_of(call);
    tiles.for_each_row(execution.threads, [&](std::int64_t tile, std::int64_t row) {
      const auto [x, gate, grad_output, grad_x, grad_gate] = rows[row];
      kernels_.backward(row_inputs(call.inputs, x, gate, weight), StridedRow::of(call.grad_output, grad_output),
                        StridedRow::of(call.grad_x, grad_x), StridedRow::of(call.grad_gate, grad_gate),
                        shares == nullptr ? nullptr : shares + tile * padded);
    });
    if (shares != nullptr) kernels_.sum_shares(StridedRow::of(call.grad_weight), shares, tiles.count(), padded);
  }

 private:
  const RowKernels& kernels_;
};

}  // namespace
}  // namespace norm

const NormKernels& norm_kernels(InstructionSet instruction_set) {
  return kernels_for<norm::Kernels, norm::kTables>(instruction_set);
}

}  // namespace deltarelay::cpu
