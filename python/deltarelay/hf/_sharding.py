"""Cuts a batch into the ranks' shards, and puts their results back in its shape."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._context import Context
from ._documents import IGNORED_LABEL, OP
from ._row import READ, Row, on_every_rank
from ._switch import guard_split_calls, switch_of

REDUNDANT = ("cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")  # Collators add these for other kernels.


def shard_batch(model: nn.Module, batch: Mapping[str, Any], **options: Any) -> dict[str, Any]:
    """This rank's arguments for a model that was enabled with a group. Every rank passes the same whole batch.

    The rows are joined into one, without their padding. Labels are shifted within each document before the cut. The
    model's loss is then this rank's share of the mean over all labels, so the ranks' losses and gradients sum to the
    whole.

    Args:
        batch: `input_ids` [B, T], and any of `position_ids`, `attention_mask`, `cu_seq_lens_q`, `labels` or
            `shift_labels`, and a processor's images and videos. `num_items_in_batch` divides the loss in the place of
            the number of labels. Other tensors [B, T, ...] are cut like `input_ids`, and keep their names.
        options: passed to `build_cp_context`: `layout`, `method` and so on.

    Returns:
        The keywords of the model's forward. Among them, `cp_context` can gather the logits.
    """
    op = "shard_batch"
    switch = switch_of(op, model)
    if switch is None or switch.group is None:
        raise ValueError(f"{op}: model must have been through enable(model, group=...), got one without a group")
    guard_split_calls(model)
    return shard_of(common_row(op, model, batch, switch.group), batch, switch.group, options)


def unshard(local: Tensor, batch: Mapping[str, Any], cp_context: Context) -> Tensor:
    """The way back from `shard_batch`: from each rank's [1, tokens, ...], [B, T, ...] on every rank, with 0 in padding.

    The gradient is that of `Context.gather`.
    """
    if not isinstance(cp_context, Context):
        raise TypeError(f"unshard: cp_context must be the one from shard_batch, got {type(cp_context).__name__}")
    return Row("unshard", batch).spread(cp_context.gather(local))


def common_row(op: str, model: nn.Module, batch: Mapping[str, Any], group: dist.ProcessGroup) -> Row:
    return on_every_rank(op, group, partial(_checked_row, op, model, batch))


def shard_of(
    row: Row, batch: Mapping[str, Any], group: dist.ProcessGroup, options: Mapping[str, Any]
) -> dict[str, Any]:
    tensors = {name: row.joined(x) for name, x in _others(batch).items()}
    if "shift_labels" in row.tensors:
        tensors["shift_labels"] = row.joined(row.tensors["shift_labels"])
    elif "labels" in row.tensors:
        tensors["shift_labels"] = row.shifted(row.joined(row.tensors["labels"]), IGNORED_LABEL)
    shard = row.arguments(tensors, group, options)
    if "shift_labels" in tensors:
        shard["labels"] = shard["shift_labels"].as_subclass(_ShiftedLabels)  # It only asks for a loss.
        shard["num_items_in_batch"] = (tensors["shift_labels"] != IGNORED_LABEL).sum().clamp_min(1)
    if batch.get("num_items_in_batch") is not None:
        shard["num_items_in_batch"] = batch["num_items_in_batch"]
    return shard


class _ShiftedLabels(Tensor):
    """Refuses the slice with which another loss, such as Trainer's label smoothing, would shift them again."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, tuple) and isinstance(index[-1], slice) and index[-1] == slice(1, None):
            raise ValueError(
                f"{OP}: a shard's labels are shifted already, and must not be shifted again, got labels[..., 1:]."
                " For Trainer, use context_parallel"
            )
        return super().__getitem__(index)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone().as_subclass(_ShiftedLabels)


def _others(batch: Mapping[str, Any]) -> dict[str, Any]:
    known = *READ, *REDUNDANT, "num_items_in_batch"
    return {name: value for name, value in batch.items() if value is not None and name not in known}


def _checked_row(op: str, model: nn.Module, batch: Mapping[str, Any]) -> Row:
    row = Row(op, batch, model)
    for name, value in _others(batch).items():
        if not isinstance(value, Tensor) or value.shape[:2] != batch["input_ids"].shape:
            raise ValueError(f"{op}: batch must hold only tensors [B, T, ...], images and cu_seq_lens_q, got {name}")
    return row
