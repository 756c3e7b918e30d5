"""Shows how time and memory follow the lengths: linear in the tokens, flat over steps, without stalls or cliffs.

python benchmarks/scaling.py --device cuda   # up to 1,048,576 tokens, in about 40 GB
python benchmarks/scaling.py --device cpu    # on one thread, in processor time
"""

import argparse
import ctypes
import gc
import random
import re
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import deltarelay
from deltarelay import _native
from deltarelay._cli.workloads import Shape, make_inputs
from deltarelay._context import Context, context_over

Call = Callable[[], object]

TRAINING = ("gdn", "kda", "convolution", "attention")
OTHERS = ("gdn decoding", "kda decoding", "convolution update", "summaries")
WINDOW = 1024  # Without one, attention on one document is quadratic.
DOCUMENTS = 4096
STEPS = 1000


class Scale(NamedTuple):
    heads: int
    tokens: tuple[int, ...]
    new_lengths: range
    step_tokens: int
    repeats: int


SCALES = {
    "cuda": Scale(8, tuple(2**power for power in range(15, 21)), range(1024, 16385, 1024), 8192, 5),
    "cpu": Scale(1, (16384, 32768, 81920, 163840), range(1024, 8193, 1024), 256, 3),
}


class Workload:
    """bfloat16 inputs with heads of size 128. Every call takes their first tokens."""

    def __init__(self, device: str, heads: int, tokens: int) -> None:
        self.device = device
        self.tokens = list(make_inputs(Shape("kda", (tokens,), heads, heads), device=device))
        self.tokens.append(self.tokens[3][..., 0].contiguous())
        self.weight = torch.randn(heads * 128, 4, dtype=torch.bfloat16, device=device)

    def call(self, op: str, boundaries: Sequence[int], context: Context | None = None) -> Call:
        """For the ops of `TRAINING`, a forward and a backward."""
        tensors = [x[:, : boundaries[-1]] for x in self.tokens]
        q, k, v, kda_gate, beta, gdn_gate = tensors if context is None else map(context.shard, tensors)
        cu_seqlens = torch.tensor(boundaries, device=self.device) if context is None else None
        x = v.flatten(2)
        packed: dict[str, Any] = {"cu_seqlens": cu_seqlens}
        split: dict[str, Any] = packed | {"cp_context": context}
        if op == "gdn":
            return training(partial(deltarelay.chunk_gated_delta_rule, **split), v, q, k, v, gdn_gate, beta)
        if op == "kda":
            return training(partial(deltarelay.chunk_kda, **split), v, q, k, v, kda_gate, beta)
        if op == "convolution":
            return training(partial(deltarelay.causal_conv1d, activation="silu", **split), x, x, self.weight)
        if op == "attention":
            attend = partial(deltarelay.varlen_attention, window=(WINDOW, 0), return_stats=True, cp_context=context)
            return training(partial(attend, cu_seqlens_q=cu_seqlens), v[0], q[0], k[0], v[0])
        if op == "gdn decoding":
            return partial(deltarelay.fused_recurrent_gated_delta_rule, q, k, v, gdn_gate, beta=beta, **packed)
        if op == "kda decoding":
            return partial(deltarelay.fused_recurrent_kda, q, k, v, kda_gate, beta, **packed)
        if op == "convolution update":
            cache = x.new_zeros(len(boundaries) - 1, *self.weight.shape)
            return partial(deltarelay.causal_conv1d_update, x, cache, weight=self.weight, **packed)
        return partial(deltarelay.state_summary, k, v, gdn_gate, beta, cu_seqlens)


def training(op: Callable[..., Any], grad_output: Tensor, *inputs: Tensor) -> Call:
    leaves = [x.detach().requires_grad_() for x in inputs]
    return lambda: torch.autograd.grad(op(*leaves)[0], leaves, grad_output)


def milliseconds(device: str, call: Call) -> float:
    clock, wait = (time.perf_counter, torch.cuda.synchronize) if device == "cuda" else (time.process_time, lambda: None)
    wait()
    start = clock()
    call()
    wait()
    return 1e3 * (clock() - start)


def median_milliseconds(device: str, call: Call) -> float:
    return statistics.median(milliseconds(device, call) for _ in range(SCALES[device].repeats))


def host_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def resident_mib() -> float:
    """Less what Python and the C library have kept of freed memory."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return host_mib("VmRSS")


def peak_mib(device: str, call: Call) -> float:
    """What a call needs beyond its inputs."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    resident = resident_mib()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    call()
    return host_mib("VmHWM") - resident


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def print_header(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")


def show_growth(workload: Workload, scale: Scale) -> None:
    columns = "op", "tokens", "ms", "ns per token", "peak MiB", "KiB per token"
    print_header(f"One document, forward + backward. Attention has a window of {WINDOW}.", *columns)
    for op in TRAINING:
        for tokens in scale.tokens:
            call = workload.call(op, [0, tokens])
            peak, elapsed = peak_mib(workload.device, call), median_milliseconds(workload.device, call)
            print_row(op, f"{tokens:,}", elapsed, 1e6 * elapsed / tokens, peak, 1024 * peak / tokens)


def show_new_lengths(workload: Workload, scale: Scale) -> None:
    lengths = scale.new_lengths
    columns = "op", "first calls, ms", "second calls, ms", "largest difference, ms"
    print_header(f"{lengths[0]:,}, {lengths[1]:,} ... {lengths[-1]:,} tokens in turn, each called twice.", *columns)
    for op in TRAINING + OTHERS:
        for other_length in (2 * lengths[-1], 500):  # Loads the kernels, and fills PyTorch's pools of memory.
            workload.call(op, [0, other_length])()
        calls = [workload.call(op, [0, tokens]) for tokens in lengths]
        pairs = [(milliseconds(workload.device, call), milliseconds(workload.device, call)) for call in calls]
        print_row(op, *map(sum, zip(*pairs, strict=True)), max(first - second for first, second in pairs))


def show_odd_lengths(workload: Workload) -> None:
    print_header(f"{DOCUMENTS:,} documents of one length.", "op", "63 tokens, ms", "64 tokens, ms", "ratio")
    for op in TRAINING + OTHERS:
        calls = [workload.call(op, range(0, length * DOCUMENTS + 1, length)) for length in (63, 64)]
        odd, even = (median_milliseconds(workload.device, call) for call in calls)
        print_row(op, odd, even, odd / even)


def show_steps(workload: Workload, scale: Scale) -> None:
    gpu = workload.device == "cuda"
    columns = "step", "host MiB", *(("GPU MiB allocated", "GPU MiB reserved") if gpu else ())
    print_header("Steps of all four ops on two ranks, with new lengths and a new context in each.", *columns)
    communicators, generator = _native.thread_communicators(2, 60), random.Random(0)

    def step(boundaries: list[int], communicator: _native.Communicator) -> None:
        context = context_over(communicator, torch.tensor(boundaries))
        with torch.autograd.set_multithreading_enabled(False):  # One rank's backward would block the other's.
            for op in TRAINING:
                workload.call(op, boundaries, context)()

    if gpu:
        torch.cuda.empty_cache()
    with ThreadPoolExecutor(2) as ranks:
        for index in range(1, STEPS + 1):
            boundaries = [0, *sorted(generator.sample(range(2, scale.step_tokens), generator.randint(1, 8)))]
            list(ranks.map(partial(step, boundaries), communicators))
            if index in (100, 250, 500, STEPS):
                on_gpu = (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) if gpu else ()
                print_row(index, resident_mib(), *(each / 2**20 for each in on_gpu))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=SCALES, default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    scale = SCALES[device]
    torch.set_num_threads(1)
    name = torch.cuda.get_device_name() if device == "cuda" else _native.system_info().cpu_instruction_set
    print(f"{name}; bfloat16; heads: {scale.heads}, of size 128")
    workload = Workload(device, scale.heads, max(*scale.tokens, 64 * DOCUMENTS))
    show_new_lengths(workload, scale)
    show_growth(workload, scale)
    show_odd_lengths(workload)
    show_steps(workload, scale)


if __name__ == "__main__":
    main()
