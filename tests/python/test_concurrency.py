"""Calls from several threads and streams, and on a GPU that is not the current one."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

from calls import OPS, actual, assert_right, expected, make_call, on_every_kernel
from cases import assert_same_bits


@pytest.mark.parametrize("op", OPS)
def test_threads_and_streams_at_once(device, op):
    """The threads' sizes differ, so they launch the same kernels with different amounts of shared memory."""
    gpu = device == "cuda"
    variants = [("bf16", 128, 4), ("bf16", 128, 4), ("float32", 128, 100), ("float32", 256, 128)]
    calls = [
        make_call(
            device,
            op,
            [(1500 if gpu and "decoding" not in op else 20) + index, 7],
            sizes=(size, size),
            dtype=dtype,
            **({"width": width} if op == "convolution-decoding" else {}),
        )
        for index, (dtype, size, width) in enumerate(variants)
    ]
    boundaries = [torch.tensor(call.boundaries, device=device) for call in calls]
    alone, start = [actual(call) for call in calls], Barrier(len(calls), timeout=60)
    if gpu:
        torch.cuda.synchronize()

    def repeat(call, cu_seqlens, want):
        # Autograd's own thread would run the backwards one after another.
        with torch.cuda.stream(torch.cuda.Stream() if gpu else None), torch.autograd.set_multithreading_enabled(False):
            start.wait()
            for got in [actual(call, cu_seqlens=cu_seqlens) for _ in range(8 if gpu else 2)]:
                assert_same_bits(got, want)

    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(repeat, calls, boundaries, alone))


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
def test_a_gpu_that_is_not_the_current_one(op):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for current, used in ((0, 1), (1, 0)):
        with torch.cuda.device(current):
            call = make_call(f"cuda:{used}", op, [70, 9])
            runs = on_every_kernel(call)
            assert torch.cuda.current_device() == current
        assert {x.device.index for run in runs.values() for x in run.values()} == {used}
        assert_right(call, runs, expected(call))
