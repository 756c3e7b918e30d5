"""Where a microbatch's documents lie, and the context that its layers share.

Building a context is a collective, so whether a layer builds one follows from calls that all of its ranks make.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._context import Context, build_cp_context
from ._checks import require


class Documents(NamedTuple):
    """Neither, if each row is one document on one rank."""

    cu_seqlens: Tensor | None = None
    cp_context: Context | None = None


@dataclass
class _Kept:
    documents: Documents
    source: Any  # The tensor of boundaries, or the length of an unpacked row.
    layer_number: int = 0  # The last that came in a forward.


# By the id of an owner, for as long as it lives: a `PackedSeqParams`, or for unpacked rows a model's process groups.
_KEPT: dict[int, dict[tuple[dist.ProcessGroup | None, str], _Kept]] = {}


def is_packed(packed_seq_params: Any) -> bool:
    return packed_seq_params is not None and packed_seq_params.qkv_format == "thd"


def documents_of(
    op: str, layer: Any, packed_seq_params: Any, group: dist.ProcessGroup | None, layout: str, tokens: int
) -> Documents:
    """For a layer that holds `tokens` of each row."""
    if group is not None and group.size() == 1:
        group = None
    if is_packed(packed_seq_params):
        return _packed(op, layer.layer_number or 0, packed_seq_params, group, layout)
    if packed_seq_params is not None:
        require(op, "packed_seq_params.qkv_format", packed_seq_params.qkv_format, "thd", "sbhd", None)
        if _boundaries(packed_seq_params, "q") is not None:
            require(op, "with cu_seqlens_q, packed_seq_params.qkv_format", packed_seq_params.qkv_format, "thd")
    if group is None:
        return Documents()
    table, length = _kept_by(layer.pg_collection), tokens * group.size()
    kept = table.get((group, layout))
    if kept is None or kept.source != length:
        kept = table[group, layout] = _Kept(_split(op, torch.tensor([0, length], device="cpu"), group, layout), length)
    return kept.documents


def _packed(op: str, layer_number: int, params: Any, group: dist.ProcessGroup | None, layout: str) -> Documents:
    table, boundaries = _kept_by(params), _boundaries(params, "q")
    if not isinstance(boundaries, Tensor):
        raise TypeError(f"deltarelay.megatron.{op}: cu_seqlens_q must be a tensor, got {type(boundaries).__name__}")
    kept = table.get((group, layout))
    recomputing = torch._C._current_graph_task_id() != -1
    # A forward that starts again may bring new boundaries in the same tensor, and only a host that waits could tell.
    if kept is None or kept.source is not boundaries or (layer_number <= kept.layer_number and not recomputing):
        documents = Documents(boundaries) if group is None else _split(op, boundaries.cpu(), group, layout)
        of_keys = _boundaries(params, "kv")
        if of_keys is not None and of_keys is not boundaries:
            require(op, "cu_seqlens_kv", of_keys.tolist(), boundaries.tolist())
        kept = table[group, layout] = _Kept(documents, boundaries)
    if not recomputing:
        kept.layer_number = layer_number
    return kept.documents


def _boundaries(params: Any, side: str) -> Any:
    """Padding follows its document, so in a causal layer it can count as a part of it."""
    padded = getattr(params, f"cu_seqlens_{side}_padded")
    return getattr(params, f"cu_seqlens_{side}") if padded is None else padded


def _kept_by(owner: Any) -> dict[tuple[dist.ProcessGroup | None, str], _Kept]:
    if id(owner) not in _KEPT:
        _KEPT[id(owner)] = {}
        weakref.finalize(owner, _KEPT.pop, id(owner))
    return _KEPT[id(owner)]


def _split(op: str, boundaries: Tensor, group: dist.ProcessGroup, layout: str) -> Documents:
    """The ranks compare their boundaries first, so the check that follows fails on all or on none."""
    context = build_cp_context(boundaries, group, layout=layout)
    if layout == "zigzag":
        parts, lengths = 2 * group.size(), boundaries.diff()
        if (uneven := lengths[lengths % parts != 0]).numel():
            raise ValueError(
                f"deltarelay.megatron.{op}: each sequence, with its padding, must have a multiple of 2 x CP = {parts}"
                f" tokens, got {int(uneven[0])}"
            )
        # Megatron has cut the tokens in this way. A context that has cut nothing would warn.
        context.shard(torch.empty(0, int(boundaries[-1]), device="cpu"))
    return Documents(cp_context=context)
