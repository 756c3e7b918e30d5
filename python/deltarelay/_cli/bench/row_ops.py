"""`deltarelay bench --norm` and `--logprobs`: how near those ops come to the speed of a copy."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from ..._logprobs import target_logprobs
from ..._norm import gated_rms_norm
from .timing import Floor, Timer

NORM_TOKENS = {"cuda": 32768, "cpu": 2048}
# Heads, their size, and whether the gate is a view into a wider projection.
NORM_SHAPES = (32, 128, False), (32, 128, True), (32, 64, False), (32, 192, False), (32, 256, False), (1, 4096, False)
LOGITS = {"cuda": [(2048, 248320), (8192, 248320), (8192, 50257)], "cpu": [(64, 248320), (256, 50257)]}

HEADER = """\
| shape                     | type     | forward | of copy | backward | of copy |
| ------------------------- | -------- | ------- | ------- | -------- | ------- |"""


@dataclass
class Row:
    """A share is the time that a copy of the pass's bytes takes, over the pass's time."""

    shape: str
    dtype: str
    forward_ms: float
    forward_share: float
    backward_ms: float
    backward_share: float

    def line(self) -> str:
        forward = f"{self.forward_ms:7.3f} | {self.forward_share:7.0%}"
        return (
            f"| {self.shape:25} | {self.dtype:8} | {forward} | {self.backward_ms:8.3f} | {self.backward_share:7.0%} |"
        )


def _measure(
    op: Callable[..., Tensor], inputs: list[Tensor], moved: tuple[int, int], timer: Timer, floor: Floor
) -> Row:
    """`moved` counts the tensors of the first input's size that the forward and the backward read or write."""
    leaves = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]
    forward_ms, backward_ms = timer.passes(lambda: op(*inputs), leaves)
    first = inputs[0]
    once_ms = first.nbytes / floor.bytes_per_ms
    return Row(
        " x ".join(map(str, first.shape)) + ("" if inputs[1].is_contiguous() else ", a view"),
        str(first.dtype).removeprefix("torch."),
        forward_ms,
        moved[0] * once_ms / forward_ms,
        backward_ms,
        moved[1] * once_ms / backward_ms,
    )


def norm_rows(device: str, dtypes: list[str], timer: Timer, floor: Floor) -> Iterator[Row]:
    for (heads, size, is_view), dtype in product(NORM_SHAPES, dtypes):
        x = torch.randn(NORM_TOKENS[device], heads, size, dtype=getattr(torch, dtype), device=device)
        gate = x.new_empty(len(x), 3 * heads if is_view else heads, size).normal_()[:, -heads:]
        yield _measure(gated_rms_norm, [x, gate, x.new_ones(size)], (3, 5), timer, floor)


def logprobs_rows(device: str, dtypes: list[str], timer: Timer, floor: Floor) -> Iterator[Row]:
    for (tokens, vocabulary), dtype in product(LOGITS[device], dtypes):
        logits = torch.randn(tokens, vocabulary, dtype=getattr(torch, dtype), device=device)
        targets = torch.randint(vocabulary, (tokens,), device=device)
        yield _measure(target_logprobs, [logits, targets], (1, 2), timer, floor)
