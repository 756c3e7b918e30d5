"""What the commands share."""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import _native

ATTENTION_METHODS = ("allgather", "ring")


def positive(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return float(text)


def lengths(text: str) -> list[int]:
    """One document as in 4096, or eight as in 8x4096."""
    count, times, length = text.rpartition("x")
    if not (length.isdecimal() and (count.isdecimal() or not times)) or int(count or 1) > 10**7 or int(length) > 10**11:
        raise argparse.ArgumentTypeError(f"expected TOKENS or COUNTxTOKENS such as 8x4096, got {text!r}")
    return [int(length)] * int(count or 1)


def chosen_device(asked: str | None) -> str:
    """By default a GPU, where there is one."""
    has_gpu = torch.cuda.is_available() and _native.system_info().has_cuda
    if asked == "cuda" and not has_gpu:
        raise ValueError("--device cuda needs a GPU and a CUDA build; see `deltarelay info`")
    return asked or ("cuda" if has_gpu else "cpu")


def methods(layout: str, group_size: int) -> dict[str, dict[str, Any]]:
    """The options of each method that serves the layout, by name."""
    chosen: dict[str, dict[str, Any]] = {name: {"method": name} for name in ("allgather", "p2p")}
    if not layout.startswith("zigzag"):
        chosen["grouped_allgather_p2p"] = {"method": "grouped_allgather_p2p", "allgather_group_size": group_size}
        chosen["recursive_doubling"] = {"method": "recursive_doubling"}
    return chosen


def table(rows: Sequence[Sequence[object]], text_columns: int) -> str:
    """Markdown, with the first row as its header."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
        cells = [f"{cell!s:{'<' if index < text_columns else '>'}{widths[index]}}" for index, cell in enumerate(row)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
