"""`deltarelay verify`: compares every way to split with one rank, on the cluster that torchrun starts it on."""

from __future__ import annotations

import argparse
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache, partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._attention import varlen_attention
from .._context import Context, build_cp_context
from .._convolution import causal_conv1d
from .._delta_rule.training import chunk_gated_delta_rule, chunk_kda
from .._sparse.attention import sparse_attention
from .._sparse.loss import indexer_loss
from .._sparse.selection import select_keys
from .error_limits import limit
from .options import ATTENTION_METHODS, chosen_device, lengths, methods, positive, table
from .workloads import Rule, Shape, make_inputs

Results = dict[str, Tensor]

_HEADER = ("op", "layout", "method", "worst result", "error", "worst gradient", "error", "ms", "")
_REGIME = "persistent"
_RESULTS = ("output", "final_state", "row_max", "row_sum", "indices")
_BY_TOKEN = (
    "output",
    "row_max",
    "row_sum",
    "indices",
    "q",
    "k",
    "v",
    "g",
    "beta",
    "x",
    "index_q",
    "index_k",
    "weights",
)
_SPARSE_OPS = "sparse attention", "indexer's loss"
_BUDGET, _GROUP_SIZE, _INDEXER_HEADS, _INDEX_SCALE = 32, 4, 4, 1 / 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], help="default: cuda where there is one. cuda takes NCCL, cpu Gloo")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="bfloat16", help="default: %(default)s")
    add("--documents", nargs="+", type=lengths, metavar="TOKENS", help="or COUNTxTOKENS; default: 100 861 63")
    add("--heads", type=positive, default=4, help="default: %(default)s")
    add("--head-dim", type=positive, default=128, help="default: %(default)s")
    add("--timeout", type=positive, default=300, metavar="SECONDS", help="of the group (default: %(default)s)")


@dataclass
class Problem:
    """One call on all tokens, which every rank builds from the same seed."""

    op: Callable[..., Any]  # Returns the output, and then the results that `others` names.
    inputs: Results
    grad_output: Tensor
    grad_final_state: Tensor | None
    others: tuple[str, ...] = ("final_state",)

    def results(self, context: Context | None, **options: Any) -> Results:
        """This rank's results, and the gradient of each input under that input's name."""

        def local(name: str, tensor: Tensor) -> Tensor:
            return context.shard(tensor) if context is not None and name in _BY_TOKEN else tensor

        leaves = {name: local(name, tensor).detach().requires_grad_() for name, tensor in self.inputs.items()}
        results = self.op(**leaves, **options, cp_context=context)
        incoming = [local("output", self.grad_output).to(results[0].dtype)]
        if self.grad_final_state is not None:
            incoming.append(self.grad_final_state)
        gradients = torch.autograd.grad(
            results[: len(incoming)], list(leaves.values()), incoming, materialize_grads=True
        )
        return {
            **{name: result.detach() for name, result in zip(("output", *self.others), results, strict=True)},
            **dict(zip(leaves, gradients, strict=True)),
        }

    def on_one_rank(self, cu_seqlens: Tensor) -> Results:
        """In float32, so that the errors are those of the split run alone."""
        inputs = {name: tensor.float() for name, tensor in self.inputs.items()}
        return replace(self, inputs=inputs).results(None, cu_seqlens=cu_seqlens)


def _attention(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None = None, **options: Any) -> list[Tensor]:
    """On a batch of one row, like the other ops."""
    return [x[None] for x in varlen_attention(q[0], k[0], v[0], cu_seqlens, causal=True, return_stats=True, **options)]


def _selection(rows: Results, **where: Any) -> Any:
    q, k, weights = (rows[name][0] for name in ("index_q", "index_k", "weights"))
    return select_keys(q, k, _BUDGET, group_size=_GROUP_SIZE, weights=weights, scale=_INDEX_SCALE, **where)


def _sparse(
    with_loss: bool,
    chosen: Callable[[], Tensor],
    cp_context: Context | None,
    cu_seqlens: Tensor | None = None,
    **rows: Tensor,
) -> list[Tensor]:
    """Attention's results and the indices; or the sum of the indexer's two losses.

    Attention takes what one rank has `chosen`, since it would refuse indices that a transfer has spoiled.
    """
    where: dict[str, Any] = {"cu_seqlens": cu_seqlens, "cp_context": cp_context}
    q, k, v, index_q, index_k, weights = (rows[name][0] for name in ("q", "k", "v", "index_q", "index_k", "weights"))
    indices = chosen() if cp_context is None else cp_context.shard(chosen(), 0)
    output, row_max, row_sum = sparse_attention(q, k, v, indices, group_size=_GROUP_SIZE, return_stats=True, **where)
    if not with_loss:
        return [x[None] for x in (output, row_max, row_sum, _selection(rows, **where))]
    where |= {"group_size": _GROUP_SIZE, "weights": weights, "index_scale": _INDEX_SCALE}
    loss = partial(indexer_loss, index_q, index_k, q, k, row_max, row_sum)
    return [(loss(indices, **where) + loss(**where))[None]]


def _problems(arguments: argparse.Namespace, documents: list[int], device: torch.device) -> dict[str, Problem]:
    """Decay would hide a lost state, so there is almost none. The host draws the numbers, as GPUs may differ."""
    generator = torch.Generator().manual_seed(0)
    dtype, heads, size = getattr(torch, arguments.dtype), arguments.heads, arguments.head_dim

    def random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    problems = {}
    rules: dict[Rule, Callable[..., Any]] = {"gdn": chunk_gated_delta_rule, "kda": chunk_kda}
    for rule, op in rules.items():
        shape = Shape(rule, tuple(documents), heads, heads)
        tensors = make_inputs(shape._replace(key_dim=size, value_dim=size), _REGIME, dtype=dtype)
        inputs = {name: tensor.to(device) for name, tensor in zip(("q", "k", "v", "g", "beta"), tensors, strict=True)}
        inputs["initial_state"], grad_final_state = random(2, len(documents), heads, size, size)
        problems[str(rule)] = Problem(
            partial(op, output_final_state=True),
            inputs,
            random(*inputs["v"].shape, dtype=dtype),
            0.1 * grad_final_state,
        )
    x, grad_output = random(2, 1, sum(documents), heads * size, dtype=dtype)
    initial_state, grad_final_state = random(2, len(documents), heads * size, 4)
    inputs = {"x": x, "weight": random(heads * size, 4), "initial_state": initial_state}
    problems["convolution"] = Problem(
        partial(causal_conv1d, activation="silu", output_final_state=True), inputs, grad_output, grad_final_state
    )
    q, grad_output = random(2, 1, sum(documents), heads, size, dtype=dtype)
    k, v = random(2, 1, sum(documents), heads // math.gcd(heads, 2), size, dtype=dtype)
    problems["attention"] = Problem(_attention, {"q": q, "k": k, "v": v}, grad_output, None, ("row_max", "row_sum"))
    # On small integers the indexer's scores are exact in any type, so the choices must be equal.
    indexer = {"index_q": (_INDEXER_HEADS, size), "index_k": (size,), "weights": (_INDEXER_HEADS,)}
    inputs = {name: random(1, sum(documents), *sizes, dtype=dtype).round() for name, sizes in indexer.items()}
    inputs |= {"q": q, "k": k, "v": v}
    chosen = cache(partial(_selection, inputs, cu_seqlens=torch.tensor([0, *documents]).cumsum(0)))
    problems[_SPARSE_OPS[0]] = Problem(partial(_sparse, False, chosen), inputs, grad_output, None, _RESULTS[2:])
    problems[_SPARSE_OPS[1]] = Problem(partial(_sparse, True, chosen), inputs, random(1, sum(documents)), None, ())
    return problems


def _splits(op: str, heads: int) -> Iterator[tuple[str, str, dict[str, Any]]]:
    ranks = dist.get_world_size()
    for layout in ("contiguous", "per_document", "zigzag", "zigzag_row"):
        if op in ("convolution", *_SPARSE_OPS):
            yield layout, "halo" if op == "convolution" else "lending", {}
            continue
        choices = methods(layout, max(2, math.isqrt(ranks)))
        if op == "attention":
            choices = {name: {"attention_method": name} for name in ATTENTION_METHODS}
        for name, options in choices.items():
            yield layout, name, options
        for degree in range(2, ranks + 1):
            if ranks % degree == heads % degree == 0:
                yield layout, f"ulysses_degree={degree}", {"ulysses_degree": degree}


def _errors(got: Results, want: Results, context: Context) -> dict[str, float]:
    """Relative errors of the whole, which all ranks learn."""
    sums = []
    for name, tensor in got.items():
        if name not in _BY_TOKEN:
            dist.all_reduce(tensor)
        wanted = context.shard(want[name]) if name in _BY_TOKEN else want[name]
        sums += [(tensor - wanted).double().square().sum(), wanted.double().square().sum()]
    totals = torch.stack(sums).view(-1, 2)
    dist.all_reduce(totals)
    errors = (totals[:, 0] / totals[:, 1].clamp_min(1e-60)).sqrt().nan_to_num(nan=math.inf, posinf=math.inf)
    return dict(zip(got, errors.tolist(), strict=True))


def _limit(op: str, name: str, dtype: str) -> float:
    if name == "indices":
        return sys.float_info.min
    regime = _REGIME if op in ("gdn", "kda") else "typical"
    return limit(name if name in _RESULTS else f"d{name}", getattr(torch, dtype), regime)


def _milliseconds(call: Callable[[], object], device: torch.device) -> float:
    def meet() -> float:
        token = torch.zeros(1, device=device)
        dist.all_reduce(token)
        token.item()
        return time.perf_counter()

    start = meet()
    call()
    return 1e3 * (meet() - start)


def compare(arguments: argparse.Namespace, device: torch.device) -> int:
    """Runs on the default group. Every rank returns the same status."""
    documents = list(chain.from_iterable(arguments.documents or [[100, 861, 63]]))
    cu_seqlens = torch.tensor([0, *documents]).cumsum(0)
    rows, mismatches = [], 0
    for op, problem in _problems(arguments, documents, device).items():
        want = problem.on_one_rank(cu_seqlens)
        for layout, label, options in _splits(op, arguments.heads):
            context = build_cp_context(cu_seqlens, None, layout=layout, **options)
            errors = _errors(problem.results(context), want, context)
            shares = {name: error / _limit(op, name, arguments.dtype) for name, error in errors.items()}
            row = [op, layout, label]
            for is_result in (True, False):
                worst = max((name for name in errors if (name in _RESULTS) == is_result), key=shares.__getitem__)
                row += [worst, f"{errors[worst]:.1e}"]
            failed = max(shares.values()) > 1
            elapsed = _milliseconds(partial(problem.results, context), device)
            rows.append([*row, f"{elapsed:.2f}", "MISMATCH" if failed else "ok"])
            mismatches += failed
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks on {device.type}, {arguments.dtype}; times are forward + backward.\n")
        print(table([_HEADER, *rows], text_columns=7))
        print(f"\n{len(rows) - mismatches} of {len(rows)} splits equal one rank.", flush=True)
    return int(mismatches > 0)


def run(arguments: argparse.Namespace) -> int:
    if "RANK" not in os.environ:
        raise ValueError("verify runs under torchrun, as in: torchrun --nproc-per-node 4 -m deltarelay verify")
    device = torch.device("cpu")
    if chosen_device(arguments.device) == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(seconds=arguments.timeout))
    try:
        return compare(arguments, device)
    finally:
        dist.destroy_process_group()
