"""Each fault that `make kernel-check` is there for, planted in a small kernel and compiled by nvcc, is found."""

import subprocess
from pathlib import Path

import pytest

from check_kernels import Cost, examine, overruns

ROOT = Path(__file__).parents[2]
GENERAL, HOPPER = "-arch=sm_80", "-gencode=arch=compute_90a,code=sm_90a"
PRELUDE = """
#include "cuda/device/product_groups.cuh"
using namespace deltarelay::cuda;
"""
PRODUCTS = """
__global__ void kernel(Block* sums, const Operand<Bfloat16>* operands, int steps) {
  Block own[BLOCKS] = {};
  DELTARELAY_NO_UNROLL
  for (int step = 0; step < steps; ++step) {
    DELTARELAY_UNROLL
    for (int b = 0; b < BLOCKS; ++b) multiply_add(own[b], operands[step], operands[b]);
  }
  DELTARELAY_UNROLL
  for (int b = 0; b < BLOCKS; ++b) sums[b] = own[b];
}
"""
WGMMA = """
struct Place { static constexpr int kOffset = 0, kTileStride = 16; static constexpr bool kTransposed = false; };
__global__ void __launch_bounds__(128, 1) kernel(Block* sums, uint32_t tile) {
  Block own[4] = {};
  begin(own);
  start_product<true, 64, true, Place, Place>(own[0].x, tile, tile);
  if (TOUCH) own[0][0] *= sums[0][0];
  start_product<true, 64, true, Place, Place>(own[0].x, tile, tile);
  commit_products();
  finish(own);
  for (int b = 0; b < 4; ++b) sums[b] = own[b];
}
"""
SHARED = """
struct Memory { char bytes[BYTES]; };
__global__ void kernel(int index) { shared_memory<Memory>().bytes[index] = 1; }
"""


@pytest.fixture
def compiled(tmp_path):
    def compile_and_examine(code, *flags):
        source, object_file = tmp_path / "kernel.cu", tmp_path / "kernel.o"
        source.write_text(PRELUDE + code)
        nvcc = ["nvcc", "-std=c++20", "--expt-relaxed-constexpr", "-Xptxas=-v", f"-I{ROOT}/src", f"-I{ROOT}/include"]
        command = ["sh", ROOT / "cmake/keep_report.sh", *nvcc, *flags, "-c", source, "-o", object_file]
        subprocess.run(command, check=True)
        return examine(object_file)

    return compile_and_examine


def test_a_new_spill_and_a_longer_loop_are_over_budget(compiled):
    budgets, complaints = compiled(PRODUCTS, GENERAL, "-DBLOCKS=8")
    assert complaints == overruns(budgets, budgets) == []
    assert budgets["kernel sm_80"].spilled_bytes == 0
    assert 16 < budgets["kernel sm_80"].hot_instructions < 100
    spilling, _ = compiled(PRODUCTS, GENERAL, "-DBLOCKS=8", "-maxrregcount=32")
    assert any("spilled bytes, over its budget of 0" in fault for fault in overruns(spilling, budgets))
    longer, _ = compiled(PRODUCTS, GENERAL, "-DBLOCKS=12")
    (fault,) = overruns(longer, budgets)
    assert "hot instructions, over its budget" in fault


def test_serialised_products_are_reported(compiled):
    assert compiled(WGMMA, HOPPER, "-DTOUCH=false")[1] == []
    assert any("serialized" in line for line in compiled(WGMMA, HOPPER, "-DTOUCH=true")[1])


@pytest.mark.parametrize(("target", "kib"), [(GENERAL, 99), (HOPPER, 227)])
def test_too_much_shared_memory_does_not_compile(compiled, capfd, target, kib):
    compiled(SHARED, target, f"-DBYTES={kib * 1024}")
    with pytest.raises(subprocess.CalledProcessError):
        compiled(SHARED, target, f"-DBYTES={kib * 1024 + 1}")
    assert f"{kib} KiB of shared memory" in capfd.readouterr().err


def test_a_kernel_and_its_budget_come_and_go_together():
    assert overruns({"new": Cost(0, 0, 0)}, {"old": Cost(0, 0, 0)}) == [
        "new: has no budget",
        "old: has a budget, and was not built",
    ]
