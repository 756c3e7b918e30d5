"""Cuts a batch into the ranks' shards, and puts their results back in its shape."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._context import Context, build_cp_context
from ._documents import IGNORED_LABEL, boundaries_of, find_starts, first_tokens, require_plain_mask
from ._switch import switch_of

_BY_TOKEN = ("input_ids", "position_ids", "attention_mask", "labels", "shift_labels")
_REDUNDANT = ("cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")  # Collators add these for other kernels.


def shard_batch(model: nn.Module, batch: Mapping[str, Any], **options: Any) -> dict[str, Any]:
    """This rank's arguments for a model that was enabled with a group. Every rank passes the same whole batch.

    The rows are joined into one, without their padding. Labels are shifted within each document before the cut. The
    model's loss is then this rank's share of the mean over all labels, so the ranks' losses and gradients sum to the
    whole.

    Args:
        batch: `input_ids` [B, T], and any of `position_ids`, `attention_mask`, `cu_seq_lens_q`, and `labels` or
            `shift_labels`. Other tensors [B, T, ...] are cut like `input_ids`, and keep their names.
        options: passed to `build_cp_context`: `layout`, `method` and so on.

    Returns:
        The keywords of the model's forward. Among them, `cp_context` can gather the logits.
    """
    op = "shard_batch"
    switch = switch_of(op, model)
    if switch is None or switch.group is None:
        raise ValueError(f"{op}: model must have been through enable(model, group=...), got one without a group")
    row = Row(op, batch)
    tensors = row.inputs() | {name: row.joined(x) for name, x in _other_tensors(op, batch).items()}
    if "shift_labels" in row.tensors:
        tensors["shift_labels"] = row.joined(row.tensors["shift_labels"])
    elif "labels" in row.tensors:
        tensors["shift_labels"] = row.shifted(row.joined(row.tensors["labels"]), IGNORED_LABEL)
    shard = row.shard(tensors, switch.group, options)
    if "shift_labels" in tensors:
        shard["labels"] = shard["shift_labels"]  # It only asks for a loss.
        shard["num_items_in_batch"] = (tensors["shift_labels"] != IGNORED_LABEL).sum().clamp_min(1)
    return shard


def unshard(local: Tensor, batch: Mapping[str, Any], cp_context: Context) -> Tensor:
    """The way back from `shard_batch`: from each rank's [1, tokens, ...], [B, T, ...] on every rank, with 0 in padding.

    The gradient is that of `Context.gather`.
    """
    if not isinstance(cp_context, Context):
        raise TypeError(f"unshard: cp_context must be the one from shard_batch, got {type(cp_context).__name__}")
    return Row("unshard", batch).spread(cp_context.gather(local))


class Row:
    """A batch's rows as one, without their padding."""

    def __init__(self, op: str, batch: Mapping[str, Any]) -> None:
        self._op, self.tensors = op, _checked_tensors(op, batch)
        self._shape, self._device = self.tensors["input_ids"].shape, self.tensors["input_ids"].device
        self._kept, self._first = _documents(op, self.tensors, batch.get("cu_seq_lens_q"))
        self.boundaries = boundaries_of(self._first)

    def joined(self, x: Tensor) -> Tensor:
        """From [B, T, ...] to [1, tokens, ...], on the device of `input_ids`."""
        return x.expand(*self._shape, *x.shape[2:]).flatten(0, 1)[None, self._kept.to(x.device)].to(self._device)

    def spread(self, x: Tensor) -> Tensor:
        """The reverse."""
        if x.shape[:2] != (1, len(self._kept)):
            raise ValueError(f"{self._op}: the shards must make up [1, {len(self._kept)}, ...], got {list(x.shape)}")
        flat = x.new_zeros((self._shape.numel(), *x.shape[2:])).index_copy(0, self._kept.to(x.device), x[0])
        return flat.view(*self._shape, *x.shape[2:])

    def shifted(self, x: Tensor, last: int) -> Tensor:
        """Each token gets the next one's value, and a document's last token gets `last`."""
        return x.masked_fill(self._first.to(x.device), last).roll(-1, 1)

    def inputs(self) -> dict[str, Any]:
        if "position_ids" in self.tensors:
            positions = self.joined(self.tensors["position_ids"])
        else:
            counted = torch.arange(len(self._kept), device="cpu") - self.boundaries[self._first.cumsum(0) - 1]
            positions = counted[None].to(self._device)
        return {"input_ids": self.joined(self.tensors["input_ids"]), "position_ids": positions}

    def shard(self, tensors: dict[str, Tensor], group: dist.ProcessGroup, options: dict[str, Any]) -> dict[str, Any]:
        """This rank's part of joined tensors, and `cp_context`."""
        if len(self._kept) < dist.get_world_size(group):
            raise ValueError(f"{self._op}: batch must have a token for each rank, got {len(self._kept)} tokens")
        if 0 in list(options.get("shard_sizes") or ()):
            raise ValueError(f"{self._op}: shard_sizes must give each rank a token, got {options['shard_sizes']}")
        context = build_cp_context(self.boundaries, group, **options)
        return {name: context.shard(x) for name, x in tensors.items()} | {"cp_context": context}


def _other_tensors(op: str, batch: Mapping[str, Any]) -> dict[str, Tensor]:
    known = *_BY_TOKEN, "cu_seq_lens_q", *_REDUNDANT
    others = {name: value for name, value in batch.items() if value is not None and name not in known}
    for name, value in others.items():
        if not isinstance(value, Tensor) or value.shape[:2] != batch["input_ids"].shape:
            raise ValueError(f"{op}: batch must hold only tensors [B, T, ...] and cu_seq_lens_q, got {name}")
    return others


def _checked_tensors(op: str, batch: Mapping[str, Any]) -> dict[str, Tensor]:
    tensors = {name: batch.get(name) for name in _BY_TOKEN if name == "input_ids" or batch.get(name) is not None}
    checked: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, got {type(tensor).__name__}")
        checked[name], shape = tensor, checked.get("input_ids", tensor).shape
        shared = name == "position_ids" and tensor.shape == (1, shape[-1])
        if tensor.dim() != 2 or (tensor.shape != shape and not shared):
            raise ValueError(f"{op}: {name} must have the batch's shape [B, T], got {list(tensor.shape)}")
    return checked


def _documents(op: str, tensors: dict[str, Tensor], cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """The tokens that are not padding, counted through the batch, and which of them start a document."""
    batch, length = tensors["input_ids"].shape
    starts = find_starts(op, (batch, length), tensors.get("position_ids"), tensors.get("attention_mask"))
    if cu_seqlens is None:
        return starts.real.flatten().nonzero()[:, 0], starts.first[starts.real]
    require_plain_mask(op, tensors.get("attention_mask"))
    first = first_tokens(op, cu_seqlens, batch * length)
    return torch.arange(len(first), device="cpu"), first
