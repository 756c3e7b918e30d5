#include "deltarelay/norm.h"

#include "deltarelay/error.h"
#include "test_memory.h"

namespace deltarelay {
namespace {

/// Each row's root mean square is 5, and the weight undoes the gate.
GatedNormInputs two_rows(Memory& memory) {
  return {memory.tensor({2, 2}, {1, 7, 5, -5}), memory.tensor({2, 2}, {0}), memory.tensor({2}, {2}), 0,
          NormActivation::sigmoid};
}

TEST(GatedNorm, OverwritesX) {
  Memory memory;
  GatedNormInputs inputs = two_rows(memory);
  memory.run_with_workspace(GatedNormForward{inputs, inputs.x});
  expect_near(values_of(inputs.x), {0.2, 1.4, 1, -1});

  inputs = two_rows(memory);
  const GatedNormBackward backward{inputs, memory.tensor({2, 2}, {1}), inputs.x, memory.tensor({2, 2}),
                                   memory.tensor({2})};
  memory.run_with_workspace(backward);
  expect_near(values_of(inputs.x), {0.168, -0.024, 0.2, 0.2});
  expect_near(values_of(backward.grad_gate), {0.1, 0.7, 0.5, -0.5});
  expect_near(values_of(backward.grad_weight), {0.6, 0.2});
}

TEST(GatedNorm, RefusesOtherOverlaps) {
  Memory memory;
  const GatedNormInputs inputs = two_rows(memory);
  const auto fresh = [&] { return memory.tensor({2, 2}); };
  EXPECT_THROW(workspace_bytes(GatedNormForward{inputs, inputs.gate}), ValueError);
  EXPECT_THROW(workspace_bytes(GatedNormForward{inputs, inputs.x.transpose(0, 1)}), ValueError);
  EXPECT_THROW(workspace_bytes(GatedNormBackward{inputs, fresh(), fresh(), inputs.x}), ValueError);
  EXPECT_THROW(workspace_bytes(GatedNormBackward{inputs, fresh(), fresh(), fresh(), inputs.weight}), ValueError);
}

}  // namespace
}  // namespace deltarelay
