"""Launches every family of CUDA kernels at small sizes, for compute-sanitizer to watch.

Inputs are made on the host and results are read there, so nearly all launches are deltarelay's. The Hopper families
need an sm_90 device; on another, their calls take the general kernels.
"""

from __future__ import annotations

import argparse
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

import deltarelay as dr
from deltarelay import _native
from deltarelay._cli.bench import implementations
from deltarelay._cli.bench.timing import determinism
from deltarelay._cli.workloads import Shape, make_inputs
from deltarelay._context import context_over

Results = Iterator[Tensor]
RULES: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "gdn": (dr.chunk_gated_delta_rule, dr.fused_recurrent_gated_delta_rule),
    "kda": (dr.chunk_kda, dr.fused_recurrent_kda),
}
ACTIVATIONS: dict[str, Any] = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True}


class Inputs:
    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    def normal(self, *shape: int, scale: float = 1, dtype: torch.dtype | None = None) -> Tensor:
        return (scale * torch.randn(shape)).to(dtype or self.dtype).to(self.device)

    def floats(self, *shape: int) -> Tensor:
        return self.normal(*shape, dtype=torch.float32)

    def indices(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def tokens(self, rule: str, batch: int, tokens: int, key_size: int, value_size: int) -> list[Tensor]:
        """q, k, v, g and beta. The first of two value heads forgets quickly, and the second hardly at all."""
        q, k = (self.normal(batch, tokens, 1, key_size, scale=0.7 * key_size**-0.5) for _ in range(2))
        g = -torch.rand(batch, tokens, 2, key_size) * torch.tensor([[8], [1e-3]])
        g = g if rule == "kda" else g[..., 0].contiguous()
        beta = torch.rand(batch, tokens, 2)
        return [q, k, self.normal(batch, tokens, 2, value_size), g.to(self.device), beta.to(self.device)]


def differentiated(call: Callable[..., Any], inputs: Sequence[Tensor]) -> Results:
    """The call's results, and the gradients of its inputs."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    results = call(*inputs)
    results = [results] if isinstance(results, Tensor) else list(results)
    yield from results
    yield from torch.autograd.grad(results, inputs, [result.detach() for result in results])


def delta_rule(make: Inputs, rule: str, key_size: int, value_size: int, tokens: int) -> Results:
    """From about 1,100 tokens on, the last document is cut into ranges."""
    chunked = RULES[rule][0]
    boundaries = make.indices([0, 70, 70, tokens - 5])
    inputs = make.tokens(rule, 1, tokens, key_size, value_size)
    yield from differentiated(
        lambda *x: chunked(*x[:5], initial_state=x[5], output_final_state=True, cu_seqlens=boundaries),
        [*inputs, make.floats(3, 2, key_size, value_size)],
    )
    q, k, v, g, beta = inputs = make.tokens(rule, 1, 100, key_size, value_size)
    yield from differentiated(
        lambda *x: chunked(*x[:5], A_log=x[5], dt_bias=x[6], **ACTIVATIONS)[0],
        [*inputs, make.floats(2), make.floats(g[0, 0].numel())],
    )
    yield from dr.state_summary(k, v, g, beta)
    yield dr.state_gradient_summary(q, k, g, beta, v)


def delta_rule_general(device: str) -> Results:
    for rule in RULES:
        yield from delta_rule(Inputs(device, torch.bfloat16), rule, 48, 24, 1100)
        yield from delta_rule(Inputs(device, torch.float32), rule, 80, 24, 150)
    _, k, _, g, beta = Inputs(device, torch.float16).tokens("gdn", 1, 100, 32, 32)
    yield dr.chunk_transitions(k, g, beta, 32)[0]


def delta_rule_hopper(device: str) -> Results:
    for rule in RULES:
        yield from delta_rule(Inputs(device, torch.bfloat16), rule, 128, 128, 1100)
        yield from delta_rule(Inputs(device, torch.bfloat16), rule, 64, 144, 150)
        yield from delta_rule(Inputs(device, torch.bfloat16), rule, 64, 64, 1100)


def mixer(device: str) -> Results:
    """Hopper's forward applies the norm, and its backward finds the states at the cuts."""
    make = Inputs(device, torch.bfloat16)
    inputs = [make.normal(1, 1100, *shape) for shape in ((512,), (2,), (2,), (2, 128))]
    weights = {"conv_weight": make.normal(512, 4), "norm_weight": make.floats(128), "A_log": make.floats(2)}
    call: Callable[..., Any] = partial(dr.delta_mixer, key_heads=1, cu_seqlens=make.indices([0, 70, 1095]))
    yield from differentiated(lambda *x: call(*x, **weights)[0], inputs)


def delta_rule_parts(device: str) -> Results:
    """Ranges so long that Hopper summarises them in parts, alone and as a middle rank. Too slow for racecheck."""
    for shape in (Shape("gdn", (3000, 17480), 8, 64), Shape("kda", (3000, 17480), 8, 64)):
        inputs = make_inputs(shape, "mixed", device=device)
        yield from differentiated(implementations.ours(shape, device), inputs)
        yield from differentiated(implementations.ours_as_rank(shape, device, 1, 3, "auto"), inputs)


def delta_rule_fades(device: str) -> Results:
    """Documents long enough that a summary ends early, with one producer and with two."""
    for shape in (Shape("gdn", (900,), 3, 48), Shape("kda", (900,), 48, 48, 64, 64)):
        inputs = make_inputs(shape, device=device)
        yield from differentiated(implementations.ours(shape, device), inputs)
        yield from dr.state_summary(*inputs[1:])


def delta_rule_gains(device: str) -> Results:
    """float16 values and norms so small that both families multiply them."""
    make = Inputs(device, torch.float16)
    for rule, size in itertools.product(RULES, (32, 128)):
        q, k, v, g, beta = make.tokens(rule, 1, 100, size, size)
        call = partial(RULES[rule][0], use_qk_l2norm_in_kernel=True, output_final_state=True)
        yield from differentiated(call, [q / 64, k / 64, v / 64, g, beta])


def delta_rule_yields(device: str) -> Results:
    """A few more chains than an H100 has multiprocessors."""
    for shape in (Shape("gdn", (1000, 100), 68, 136), Shape("kda", (1100,), 136, 136)):
        yield from differentiated(implementations.ours(shape, device), make_inputs(shape, "mixed", device=device))


def ranks(device: str) -> Results:
    """The kernels that upload tables and compare the ranks' calls, and the spoiling of results where those differ."""

    def run(communicator: Any, scales: Sequence[float]) -> list[Tensor]:
        context = context_over(communicator, torch.tensor([0, 30, 100]), watch_calls=True, check_calls=False)
        inputs = Inputs(device, torch.bfloat16).tokens("gdn", 1, 50, 32, 32)
        output = RULES["gdn"][0](*inputs, scale=scales[communicator.rank], cp_context=context)[0]
        return [output.cpu().nan_to_num()]

    for scales in ((1, 1), (1, 2)):
        with ThreadPoolExecutor(2) as pool:
            for results in pool.map(partial(run, scales=scales), _native.thread_communicators(2, 60)):
                yield from results


def convolve(make: Inputs, channels: int, width: int) -> Results:
    boundaries = make.indices([0, 2, 2, 145])
    x, residual = make.normal(1, 150, channels), make.normal(1, 150, channels)
    yield from differentiated(
        lambda x, weight, bias, residual, state: dr.causal_conv1d(
            x, weight, bias, residual, state, output_final_state=True, activation="silu", cu_seqlens=boundaries
        ),
        [x, make.normal(channels, width), make.normal(channels), residual, make.floats(3, channels, width)],
    )
    pool, weight, slots = make.normal(5, channels, width), make.normal(channels, width), make.indices([3, -1, 0])
    yield dr.causal_conv1d(x, weight, initial_state=pool, cu_seqlens=boundaries, state_indices=slots)[0]
    yield from dr.causal_conv1d_update(make.normal(3, channels), pool, weight=weight, state_indices=slots)


def convolution(device: str) -> Results:
    """The first shape takes the streaming and vector kernels, and the second the general ones."""
    yield from convolve(Inputs(device, torch.bfloat16), 128, 4)
    yield from convolve(Inputs(device, torch.float32), 37, 5)


def norm(device: str) -> Results:
    """Rows within a warp, rows of several warps, and rows that go element by element."""
    make = Inputs(device, torch.bfloat16)
    for size in (128, 2048, 37, 1001):
        yield from differentiated(dr.gated_rms_norm, [make.normal(35, size), make.normal(35, size), make.floats(size)])


def logprobs(device: str) -> Results:
    """Unaligned rows of two parts, whose gradient is aligned otherwise, and then alike."""
    make = Inputs(device, torch.bfloat16)
    logits, targets = make.normal(3, 70001)[:, 2:], make.indices([69998, -1, 0])
    for overwrite in (False, True):
        yield from differentiated(partial(dr.target_logprobs, targets=targets, overwrite_logits=overwrite), [logits])


def decoding(device: str) -> Results:
    make = Inputs(device, torch.bfloat16)
    for rule, (key_size, value_size) in itertools.product(RULES, [(128, 128), (40, 22)]):
        _, recurrent = RULES[rule]
        pool = make.floats(6, 2, key_size, value_size)
        q, k, v, g, beta = make.tokens(rule, 3, 2, key_size, value_size)
        drafts = make.indices([[0, 1], [-1, -1], [5, 2]])
        yield recurrent(q, k, v, g=g, beta=beta, initial_state=pool, state_indices=drafts)[0]
        yield pool
    for rule, v_first in itertools.product(RULES, (False, True)):
        yield from verify(make, rule, v_first)
        yield from step(make, rule, v_first)


def verify(make: Inputs, rule: str, v_first: bool) -> Results:
    """A tree of draft tokens, from 16-bit pools into scratches."""
    q, k, v, g, beta = make.tokens(rule, 2, 5, 128, 72)
    states, windows = (2, 72, 128) if v_first else (2, 128, 72), (3, 136) if v_first else (136, 3)
    slots: dict[str, Any] = {
        "state_indices": make.indices([2, 0]),
        "draft_parents": make.indices([[0, 0, 0, 1, 2]] * 2),
    }
    scratch = make.floats(2, 5, *states)
    options = {"initial_state": make.normal(3, *states), "state_v_first": v_first, "draft_states": scratch}
    yield from (RULES[rule][1](q, k, v, g=g, beta=beta, **options, **slots)[0], scratch)
    pool, scratch = (x.mT if v_first else x for x in (make.normal(3, *windows), make.normal(2, 5, *windows)))
    x, weight = make.normal(2, 5, 136), make.normal(136, 4)
    yield from (dr.causal_conv1d_update(x, pool, weight=weight, draft_states=scratch, **slots)[0], scratch)


def step(make: Inputs, rule: str, v_first: bool) -> Results:
    """A rolling window, alone and within the mixer's one kernel."""
    _, _, gate, g, beta = make.tokens(rule, 2, 3, 128, 128)
    qkv, weight, pool = make.normal(2, 3, 512), make.normal(512, 4), make.normal(7, 2, 128, 128)
    windows = make.normal(7, 5, 512).mT if v_first else make.normal(7, 512, 5)
    indices = make.indices([[1, 2, 3], [6, 5, 4]])
    slots: dict[str, Any] = {"num_accepted_tokens": make.indices([3, 1]), "history_first": True}
    yield dr.causal_conv1d_update(qkv, windows, weight=weight, state_indices=indices[:, 0], **slots)[0]
    slots |= {"initial_state": pool, "initial_conv_state": windows, "state_indices": indices, "state_v_first": v_first}
    weights: dict[str, Any] = {"conv_weight": weight, "norm_weight": make.floats(128), "A_log": make.floats(2)}
    yield from (dr.delta_mixer_step(qkv, g, beta, gate, key_heads=1, **weights, **slots), pool, windows)


def prefill(device: str) -> Results:
    """A single token beside a prompt that is cut, with checkpoints in its first chunk, between two, and within one."""
    for rule, dtype, sizes in itertools.product(RULES, (torch.bfloat16, torch.float16), [(128, 128), (40, 22)]):
        make = Inputs(device, dtype)
        pool = make.normal(6, 2, *sizes)
        yield RULES[rule][0](
            *make.tokens(rule, 1, 1501, *sizes),
            initial_state=pool,
            state_v_first=sizes[0] == sizes[1] and rule == "gdn",
            cu_seqlens=make.indices([0, 1, 1501]),
            state_indices=make.indices([1, 5]),
            checkpoint_indices=make.indices([[-1, -1, -1], [2, 3, 4]]),
            checkpoint_offsets=make.indices([[0, 0, 0], [9, 128, 1000]]),
        )[0]
        yield pool


def attend(make: Inputs, boundaries: list[int], heads: int, size: int, **options: Any) -> Results:
    inputs = [make.normal(boundaries[-1] + 3, count, size) for count in (heads, 1, 1)]
    cu_seqlens = make.indices(boundaries)
    yield from differentiated(lambda q, k, v: dr.varlen_attention(q, k, v, cu_seqlens, **options), inputs)


def attention_general(device: str) -> Results:
    make = Inputs(device, torch.float32)
    yield from attend(make, [0, 30, 30, 150], 2, 20, causal=True)
    mask = (torch.rand(103, 103) < 0.5).to(device)
    yield from attend(Inputs(device, torch.bfloat16), [0, 100], 1, 64, mask=mask)
    q, k = make.normal(50, 2, 32), make.normal(50, 2, 32)
    parts: list[Any] = [dr.varlen_attention(q, half, half, return_stats=True) for half in k.split(25)]
    yield from dr.merge_attention(parts)


def attention_hopper(device: str) -> Results:
    for size in (64, 128, 256):
        yield from attend(Inputs(device, torch.bfloat16), [0, 30, 30, 300], 2, size, causal=True)


def attention_one_pass(device: str) -> Results:
    """Long enough that Hopper's backward takes one pass, and adds its sums in any order or in a fixed one."""
    for fixed in (False, True):
        with determinism(fixed):
            yield from attend(Inputs(device, torch.bfloat16), [0, 3072], 1, 128, causal=True)


def sparse(device: str) -> Results:
    """Hopper scores the second and the third."""
    where: dict[str, Any] = {"cu_seqlens": torch.tensor([0, 9, 70], device=device), "group_size": 4}

    def step(index_q: Tensor, index_k: Tensor, weights: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        indices: Any = dr.select_keys(index_q, index_k, 40, weights=weights, **where)
        output, row_max, row_sum = dr.sparse_attention(q, k, v, indices, return_stats=True, **where)
        loss = dr.indexer_loss(index_q, index_k, q, k, row_max, row_sum, indices, weights=weights, **where)
        return output + loss[:, None, None]

    for dtype, size in ((torch.float32, 20), (torch.bfloat16, 256), (torch.float16, 128)):
        shapes = (5, size), (size,), (5,), (8, size), (1, size), (1, size)
        yield from differentiated(step, [Inputs(device, dtype).normal(75, *shape) for shape in shapes])


FAMILIES = {
    family.__name__.replace("_", "-"): family
    for family in (
        delta_rule_general,
        delta_rule_hopper,
        delta_rule_parts,
        delta_rule_fades,
        delta_rule_gains,
        delta_rule_yields,
        mixer,
        ranks,
        convolution,
        norm,
        logprobs,
        decoding,
        prefill,
        attention_general,
        attention_hopper,
        attention_one_pass,
        sparse,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES), help=f"by default all: {', '.join(FAMILIES)}")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(FAMILIES):
        parser.error(f"families must be among {', '.join(FAMILIES)}, got {', '.join(sorted(unknown))}")
    torch.manual_seed(0)
    for name in arguments.families:
        start = time.perf_counter()
        finite = [bool(result.detach().cpu().isfinite().all()) for result in FAMILIES[name](arguments.device)]
        if not all(finite):
            raise SystemExit(f"{name}: result {finite.index(False)} is not finite")
        print(f"{name}: {len(finite)} results in {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
