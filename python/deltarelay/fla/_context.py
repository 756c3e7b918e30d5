"""FLA's context, which describes a rank's own tokens, around one of ours."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._context import Context
from .._context import build_cp_context as build_context
from .._tracing import untraced
from ._tensors import require_tensors

_OP = "build_cp_context"
_KEPT = 16


@dataclass(frozen=True, eq=False)
class FLACPContext:
    """What `build_cp_context` returns. FLA's other ops can read it as one of their own.

    Attributes:
        context: the `deltarelay.Context`, for `shard`, `gather` and softmax attention.
        cu_seqlens, cu_seqlens_cpu: the boundaries within this rank's tokens, as int32.
        pre_num_conv_tokens: the tokens of this rank's first document that lie before the rank.
        pre_num_ranks, post_num_ranks: the other ranks that hold its first document before it, and its last after it.
            With "zigzag" these are None, and those that end in `_by_part` say the same of the rank's two parts.
    """

    context: Context
    group: dist.ProcessGroup | None
    cu_seqlens: Tensor
    cu_seqlens_cpu: Tensor
    conv1d_kernel_size: int | None
    layout: str
    is_first_rank: bool | None = None
    is_last_rank: bool | None = None
    pre_num_ranks: int | None = None
    post_num_ranks: int | None = None
    pre_num_conv_tokens: int | None = None
    pre_num_ranks_dev: None = None
    post_num_ranks_dev: None = None
    part_len: int | None = None
    front_num_seqs: int | None = None
    is_first_by_part: tuple[bool, bool] | None = None
    is_last_by_part: tuple[bool, bool] | None = None
    pre_num_ranks_by_part: tuple[int, int] | None = None
    post_num_ranks_by_part: tuple[int, int] | None = None
    pre_num_conv_tokens_by_part: tuple[int, int] | None = None

    @property
    def num_seqs(self) -> int:
        return len(self.cu_seqlens) - 1

    @property
    def is_cp_enabled(self) -> bool:
        return True

    def copy_for_backward(self) -> FLACPContext:
        """A context never changes, so it is its own copy."""
        return self


# Each group has its own, so that its ranks agree on what they must build, whatever other groups they are in.
_RECENT: defaultdict[object, dict[object, FLACPContext]] = defaultdict(dict)


def build_cp_context(
    cu_seqlens: Tensor,
    group: dist.ProcessGroup | None,
    conv1d_kernel_size: int | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    use_tf32x3_affine_chain: bool = True,
    layout: str = "contiguous",
    **kwargs: Any,
) -> FLACPContext:
    """Cuts the row into equal parts: one for each of the P ranks, or with "zigzag" the parts r and 2P - 1 - r of 2P.

    Every rank of the group must make the call. It is a collective in which the host waits, unless it repeats a recent
    one, so every layer may make it. It reads the boundaries each time, from `cu_seqlens_cpu` if that is given.
    """
    group = dist.group.WORLD if group is None else group
    context = untraced(_remembered, cu_seqlens, cu_seqlens_cpu, group, conv1d_kernel_size, layout)
    if kwargs or use_tf32x3_affine_chain is False:
        context.context.guard(_refuse_options, kwargs)
    return context


def _refuse_options(unknown: dict[str, Any]) -> None:
    if unknown:
        raise TypeError(f"{_OP}: keywords must be those of its signature, got {', '.join(unknown)}")
    raise ValueError(f"{_OP}: use_tf32x3_affine_chain must be True, got False")


def _remembered(
    cu_seqlens: Tensor, cu_seqlens_cpu: Tensor | None, group: dist.ProcessGroup | None, width: int | None, layout: str
) -> FLACPContext:
    source = cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu
    boundaries = tuple(source.flatten().tolist()) if isinstance(source, Tensor) else ()
    recent, key = _RECENT[group], (boundaries, width, layout, getattr(cu_seqlens, "device", None))
    if key not in recent:
        ours = "zigzag_row" if layout == "zigzag" else "contiguous"
        context = build_context(cu_seqlens, group, cu_seqlens_cpu=cu_seqlens_cpu, layout=ours)
        parts = context.guard(_own_parts, cu_seqlens, boundaries, group, layout)
        with torch.inference_mode(False):
            own = torch.tensor(_joined(parts), dtype=torch.int32, device="cpu")
            on_device = own.to(cu_seqlens.device, non_blocking=True)
        recent[key] = FLACPContext(context, group, on_device, own, width, layout, **_attributes(parts))
        if len(recent) > _KEPT:
            del recent[next(iter(recent))]
    return recent[key]


class _Part(NamedTuple):
    ends: list[int]  # Of its documents, from its own start.
    tokens_before: int
    parts_before: int
    parts_after: int


def _own_parts(
    cu_seqlens: Tensor, boundaries: tuple[int, ...], group: dist.ProcessGroup | None, layout: str
) -> list[_Part]:
    require_tensors(_OP, cu_seqlens=cu_seqlens)
    if layout not in ("contiguous", "zigzag"):
        raise ValueError(f"{_OP}: layout must be 'contiguous' or 'zigzag', got {layout!r}")
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    indices = [rank, 2 * ranks - 1 - rank] if layout == "zigzag" else [rank]
    count = ranks * len(indices)
    size, rest = divmod(boundaries[-1], count)
    if rest or not size:
        raise ValueError(f"{_OP}: cu_seqlens must end at a positive multiple of {count}, got {boundaries[-1]}")
    return [_part(boundaries, index, size) for index in indices]


def _part(boundaries: tuple[int, ...], index: int, size: int) -> _Part:
    begin = index * size
    first, last = bisect_right(boundaries, begin) - 1, bisect_left(boundaries, begin + size)
    return _Part(
        ends=sorted({size, *(each - begin for each in boundaries[first + 1 : last])}),
        tokens_before=begin - boundaries[first],
        parts_before=index - boundaries[first] // size,
        parts_after=(boundaries[last] - 1) // size - index,
    )


def _joined(parts: list[_Part]) -> list[int]:
    return [0, *(index * part.ends[-1] + end for index, part in enumerate(parts) for end in part.ends)]


def _attributes(parts: list[_Part]) -> dict[str, Any]:
    front, back = parts[0], parts[-1]
    if len(parts) == 1:
        return {
            "is_first_rank": front.parts_before == 0,
            "is_last_rank": front.parts_after == 0,
            "pre_num_ranks": front.parts_before,
            "post_num_ranks": front.parts_after,
            "pre_num_conv_tokens": front.tokens_before,
        }
    return {
        "part_len": front.ends[-1],
        "front_num_seqs": len(front.ends),
        "is_first_by_part": (front.parts_before == 0, back.parts_before == 0),
        "is_last_by_part": (front.parts_after == 0, back.parts_after == 0),
        "pre_num_ranks_by_part": (front.parts_before, back.parts_before),
        "post_num_ranks_by_part": (front.parts_after, back.parts_after),
        "pre_num_conv_tokens_by_part": (front.tokens_before, back.tokens_before),
    }
