"""Cuts a batch into the ranks' shards."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._context import build_cp_context
from ._documents import boundaries_of, find_starts, first_tokens, require_plain_mask
from ._switch import switches

_OP = "shard_batch"
_IGNORED_LABEL = -100
_BY_TOKEN = ("input_ids", "position_ids", "attention_mask", "labels", "shift_labels")
_REDUNDANT = ("cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")  # Collators add these for other kernels.


def shard_batch(model: nn.Module, batch: Mapping[str, Any], **options: Any) -> dict[str, Any]:
    """This rank's arguments for a model that was enabled with a group. Every rank passes the same whole batch.

    The rows are joined into one, without their padding. Labels are shifted within each document before the cut. The
    model's loss is then this rank's share of the mean over all labels, so the ranks' losses and gradients sum to the
    whole.

    Args:
        batch: `input_ids` [B, T], and any of `position_ids`, `attention_mask`, `cu_seq_lens_q`, and `labels` or
            `shift_labels`.
        options: passed to `build_cp_context`: `layout`, `method` and so on.

    Returns:
        The keywords of the model's forward. Among them, `cp_context` can gather the logits.
    """
    switch = next(switches(_OP, model))
    if switch is None or switch.group is None:
        raise ValueError(f"{_OP}: model must have been through enable(model, group=...), got one without a group")
    tensors = _checked_tensors(batch)
    input_ids = tensors["input_ids"]
    kept, first = _documents(tensors, batch.get("cu_seq_lens_q"))
    if len(kept) < dist.get_world_size(switch.group):
        raise ValueError(f"{_OP}: batch must have a token for each rank, got {len(kept)} tokens")
    boundaries = boundaries_of(first)
    context = build_cp_context(boundaries, switch.group, **options)

    def joined(x: Tensor) -> Tensor:
        return x.expand(input_ids.shape).flatten()[kept.to(x.device)]

    counted = torch.arange(len(kept), device="cpu") - boundaries[first.cumsum(0) - 1]
    rows = {"input_ids": joined(input_ids)}
    rows["position_ids"] = joined(tensors["position_ids"]) if "position_ids" in tensors else counted
    if "shift_labels" in tensors:
        rows["shift_labels"] = joined(tensors["shift_labels"])
    elif "labels" in tensors:
        labels = joined(tensors["labels"])
        rows["shift_labels"] = labels.masked_fill(first.to(labels.device), _IGNORED_LABEL).roll(-1)
    shard: dict[str, Any] = {name: context.shard(row.to(input_ids.device)[None]) for name, row in rows.items()}
    if "shift_labels" in rows:
        shard["labels"] = shard["shift_labels"]  # It only asks for a loss.
        shard["num_items_in_batch"] = (rows["shift_labels"] != _IGNORED_LABEL).sum().clamp_min(1)
    return shard | {"cp_context": context}


def _checked_tensors(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    for name, value in batch.items():
        if value is not None and name not in (*_BY_TOKEN, "cu_seq_lens_q", *_REDUNDANT):
            raise ValueError(f"{_OP}: batch must hold only {', '.join(_BY_TOKEN)} and cu_seq_lens_q, got {name}")
    tensors = {name: batch.get(name) for name in _BY_TOKEN if name == "input_ids" or batch.get(name) is not None}
    checked: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{_OP}: {name} must be a tensor, got {type(tensor).__name__}")
        checked[name], shape = tensor, checked.get("input_ids", tensor).shape
        shared = name == "position_ids" and tensor.shape == (1, shape[-1])
        if tensor.dim() != 2 or (tensor.shape != shape and not shared):
            raise ValueError(f"{_OP}: {name} must have the batch's shape [B, T], got {list(tensor.shape)}")
    return checked


def _documents(tensors: dict[str, Tensor], cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """The tokens that are not padding, counted through the batch, and which of them start a document."""
    batch, length = tensors["input_ids"].shape
    starts = find_starts(_OP, (batch, length), tensors.get("position_ids"), tensors.get("attention_mask"))
    if cu_seqlens is None:
        return starts.real.flatten().nonzero()[:, 0], starts.first[starts.real]
    require_plain_mask(_OP, tensors.get("attention_mask"))
    first = first_tokens(_OP, cu_seqlens, batch * length)
    return torch.arange(len(first), device="cpu"), first
