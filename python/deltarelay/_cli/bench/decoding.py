"""`deltarelay bench --decode`: how near one token of each sequence comes to the speed of copying the states."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch

from ..._convolution import causal_conv1d_update
from ..._delta_rule.decoding import fused_recurrent_gated_delta_rule, fused_recurrent_kda
from ..workloads import Rule, Shape, make_inputs
from .convolution import CHANNELS, WIDTH
from .report import one_line
from .timing import Call, Floor, Timer

SEQUENCES = {"cuda": (256, 8), "cpu": (16,)}
RULES: dict[Rule, tuple[Callable[..., Any], str, int]] = {  # Ours, FLA's module, and the key heads.
    "gdn": (fused_recurrent_gated_delta_rule, "fla.ops.gated_delta_rule", 16),
    "kda": (fused_recurrent_kda, "fla.ops.kda", 32),
}
VALUE_HEADS = 32

HEADER = """\
| op          | states | sequences | type     | in a pool | of copy | new states | of copy |      fla | / new states |
| ----------- | ------ | --------- | -------- | --------- | ------- | ---------- | ------- | -------- | ------------ |\
"""


@dataclass
class Row:
    """`pool_ms` is in place through shuffled slots. `plain_ms` is the call as FLA takes it."""

    op: str
    layout: str
    sequences: int
    dtype: str
    copy_ms: float
    pool_ms: float
    plain_ms: float
    fla_ms: float | None = None
    fla_error: str | None = None

    def line(self) -> str:
        pool = f"{self.pool_ms:9.3f} | {self.copy_ms / self.pool_ms:7.0%}"
        plain = f"{self.plain_ms:10.3f} | {self.copy_ms / self.plain_ms:7.0%}"
        fla = (
            f"{'':8} | {'':12}" if self.fla_ms is None else f"{self.fla_ms:8.3f} | {self.fla_ms / self.plain_ms:12.2f}"
        )
        cells = f"| {self.op:11} | {self.layout:6} | {self.sequences:9} | {self.dtype:8} | {pool} | {plain} | {fla} |"
        return cells + (f" fla failed: {self.fla_error}" if self.fla_error else "")

    def add_fla(self, module: str, function: str, call: Callable[[Any], object], timer: Timer) -> None:
        try:
            theirs: Call = partial(call, getattr(importlib.import_module(module), function))
            theirs()
            self.fla_ms = timer.flushed(theirs)
        except Exception as error:  # One failure should not cost the other measurements.
            self.fla_error = one_line(error)


def _slots(sequences: int, device: str) -> torch.Tensor:
    return torch.randperm(2 * sequences, device=device, dtype=torch.int32)[:sequences]


def _recurrence(
    rule: Rule, v_first: bool, sequences: int, dtype: str, device: str, with_fla: bool, timer: Timer, floor: Floor
) -> Row:
    ours, fla_module, key_heads = RULES[rule]
    shape = Shape(rule, (sequences,), key_heads, VALUE_HEADS)
    tensors = make_inputs(shape, "typical", dtype=getattr(torch, dtype), device=device)
    inputs = {name: x[0].unsqueeze(1) for name, x in zip(("q", "k", "v", "g", "beta"), tensors, strict=True)}
    options = {"use_qk_l2norm_in_kernel": True, "state_v_first": v_first}
    pool = torch.randn(2 * sequences, VALUE_HEADS, inputs["k"].shape[3], inputs["v"].shape[3], device=device)
    states, slots = pool[:sequences], _slots(sequences, device)

    def plain(op: Callable[..., Any]) -> object:
        return op(**inputs, **options, initial_state=states, output_final_state=True)

    row = Row(
        rule,
        "V, K" if v_first else "K, V",
        sequences,
        dtype,
        2 * states.nbytes / floor.bytes_per_ms,
        timer.flushed(lambda: ours(**inputs, **options, initial_state=pool, state_indices=slots)),
        timer.flushed(lambda: plain(ours)),
    )
    if with_fla:
        row.add_fla(fla_module, ours.__name__, plain, timer)
    return row


def _convolution(sequences: int, dtype: str, device: str, timer: Timer, floor: Floor) -> Row:
    shapes = (sequences, 1, CHANNELS), (CHANNELS, WIDTH), (2 * sequences, CHANNELS, WIDTH)
    x, weight, pool = (torch.randn(shape, dtype=getattr(torch, dtype), device=device) for shape in shapes)
    states, slots = pool[:sequences], _slots(sequences, device)
    update = partial(causal_conv1d_update, x, weight=weight, activation="silu")
    copy_ms = 2 * (states.nbytes + x.nbytes) / floor.bytes_per_ms
    pool_ms = timer.flushed(lambda: update(pool, state_indices=slots))
    return Row("convolution", "D, W", sequences, dtype, copy_ms, pool_ms, timer.flushed(lambda: update(states)))


def rows(device: str, dtypes: list[str], with_fla: bool, timer: Timer, floor: Floor) -> Iterator[Row]:
    for sequences, dtype in product(SEQUENCES[device], dtypes):
        for rule, v_first in product(RULES, (False, True)):
            yield _recurrence(rule, v_first, sequences, dtype, device, with_fla, timer, floor)
        yield _convolution(sequences, dtype, device, timer, floor)
