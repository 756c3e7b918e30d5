"""`deltarelay bench --convolution`: how near the convolution comes to the speed of a copy."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..._convolution import causal_conv1d
from ..workloads import GPU_SHAPES
from .timing import Floor, Timer

CHANNELS = 8192
WIDTH = 4
GPU_DOCUMENTS = {"long": GPU_SHAPES["gdn-long"].cu_seqlens, "packed": GPU_SHAPES["gdn-packed"].cu_seqlens}
CPU_DOCUMENTS = {"long": [0, 4096]}

HEADER = """\
| documents | tokens | type     | forward | of copy | backward | of copy |
| --------- | ------ | -------- | ------- | ------- | -------- | ------- |"""


@dataclass
class Row:
    """A share is the time that a copy of the pass's bytes takes, over the pass's time."""

    documents: str
    tokens: int
    dtype: str
    forward_ms: float
    forward_share: float
    backward_ms: float
    backward_share: float

    def line(self) -> str:
        forward = f"{self.forward_ms:7.3f} | {self.forward_share:7.0%}"
        backward = f"{self.backward_ms:8.3f} | {self.backward_share:7.0%}"
        return f"| {self.documents:9} | {self.tokens:6} | {self.dtype:8} | {forward} | {backward} |"


def _measure(name: str, boundaries: list[int], dtype: str, device: str, timer: Timer, floor: Floor) -> Row:
    shapes = (1, boundaries[-1], CHANNELS), (CHANNELS, WIDTH), (CHANNELS,)
    leaves = [torch.randn(shape, dtype=getattr(torch, dtype), device=device, requires_grad=True) for shape in shapes]
    x, weight, bias = leaves
    cu_seqlens = torch.tensor(boundaries, device=device)

    def forward() -> torch.Tensor:
        return causal_conv1d(x, weight, bias, activation="silu", cu_seqlens=cu_seqlens)[0]

    forward_ms, backward_ms = timer.passes(forward, leaves)
    # A forward reads x and writes the output. A backward reads x and the output's gradient, and writes that of x.
    once_ms = x.nbytes / floor.bytes_per_ms
    return Row(
        name, boundaries[-1], dtype, forward_ms, 2 * once_ms / forward_ms, backward_ms, 3 * once_ms / backward_ms
    )


def rows(device: str, dtypes: list[str], timer: Timer, floor: Floor) -> Iterator[Row]:
    for name, boundaries in (GPU_DOCUMENTS if device == "cuda" else CPU_DOCUMENTS).items():
        for dtype in dtypes:
            yield _measure(name, boundaries, dtype, device, timer, floor)
