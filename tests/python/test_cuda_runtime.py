"""What a call leaves alone in CUDA, and what it says where CUDA cannot start."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import deltarelay
from cases import OPS, make_case
from deltarelay import _native


def driver(name, *arguments):
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments) == 0, name


def current_context():
    context = ctypes.c_void_p()
    driver("cuCtxGetCurrent", ctypes.byref(context))
    return context.value


@contextmanager
def green_context():
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=64, device_id=0)
    context.set_context()
    try:
        yield
    finally:
        context.pop_context()


@pytest.mark.gpu
def test_a_call_stays_in_the_callers_green_context(rule):
    inputs = make_case("cuda", rule, [2000]).inputs
    want = OPS[rule](**inputs)[0]
    with green_context():
        before = current_context()
        got = OPS[rule](**inputs)[0]
        assert current_context() == before
    assert torch.equal(got, want)


@pytest.mark.gpu
def test_a_thread_without_a_context_gets_the_primary_one(rule):
    inputs = make_case("cuda", rule, [2000]).inputs
    want = OPS[rule](**inputs)[0]
    OPS[rule](**inputs)  # The allocator then has all that the next call needs, and makes no call to CUDA.
    with ThreadPoolExecutor(1) as pool:
        got, context = pool.submit(lambda: (OPS[rule](**inputs)[0], current_context())).result()
    assert context == current_context()
    assert torch.equal(got, want)


@pytest.mark.gpu
def test_boundaries_from_the_host_may_change_while_the_call_waits_its_turn():
    x, weight = torch.ones(1, 5000, 8, device="cuda"), torch.ones(8, 2, device="cuda")
    boundaries = torch.arange(0, 5001, 2)
    deltarelay.causal_conv1d(x, weight, cu_seqlens=boundaries)
    torch.cuda._sleep(200_000_000)
    output, _ = deltarelay.causal_conv1d(x, weight, cu_seqlens=boundaries)
    deltarelay.causal_conv1d(x, weight, cu_seqlens=boundaries.zero_())
    assert output[0, :, 0].tolist() == [1, 2] * 2500


@pytest.mark.skipif(not _native.system_info().has_cuda, reason="needs the CUDA back end")
def test_info_says_why_cuda_cannot_start():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    info = subprocess.check_output([sys.executable, "-m", "deltarelay", "info"], env=environment, text=True)
    assert "this build needs a driver for CUDA 1" in info
    assert "driver version is insufficient" in info or "no CUDA-capable device" in info
