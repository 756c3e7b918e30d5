"""A batch's rows as one, without their padding, and a rank's part of that."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._context import build_cp_context
from ._documents import boundaries_of, find_starts, first_tokens, require_every_row, require_plain_mask, text_positions
from ._images import GRIDS, PATCHES, Pictures

_BY_TOKEN = ("input_ids", "position_ids", "attention_mask", "labels", "shift_labels")
READ = (*_BY_TOKEN, "cu_seq_lens_q", *PATCHES, *GRIDS)


class Row:
    def __init__(self, op: str, batch: Mapping[str, Any], model: nn.Module | None = None) -> None:
        """Only with `model` are the images read."""
        self._op, self._batch, self.tensors = op, batch, _checked_tensors(op, batch)
        self._shape, self._device = self.tensors["input_ids"].shape, self.tensors["input_ids"].device
        self._kept, self._first = _documents(op, self.tensors, batch.get("cu_seq_lens_q"))
        self.boundaries, self.tokens = boundaries_of(self._first), len(self._kept)
        self._pictures = None
        if model is not None and any(batch.get(name) is not None for name in PATCHES):
            self._pictures = Pictures(op, model, batch)
            if "position_ids" not in self.tensors:
                self.tensors["position_ids"] = self._pictures.positions()

    def joined(self, x: Tensor) -> Tensor:
        """From [B, T, ...] to [1, tokens, ...], on the device of `input_ids`."""
        return x.expand(*self._shape, *x.shape[2:]).flatten(0, 1)[None, self._kept.to(x.device)].to(self._device)

    def spread(self, x: Tensor) -> Tensor:
        """The reverse."""
        if x.shape[:2] != (1, self.tokens):
            raise ValueError(f"{self._op}: the shards must make up [1, {self.tokens}, ...], got {list(x.shape)}")
        flat = x.new_zeros((self._shape.numel(), *x.shape[2:])).index_copy(0, self._kept.to(x.device), x[0])
        return flat.view(*self._shape, *x.shape[2:])

    def shifted(self, x: Tensor, last: int) -> Tensor:
        """Each token gets the next one's value, and a document's last token gets `last`."""
        return x.masked_fill(self._first.to(x.device), last).roll(-1, 1)

    def arguments(
        self, others: dict[str, Tensor], group: dist.ProcessGroup | None, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The model's keywords, and `others`, which are joined. With a group they are this rank's part."""
        tensors = {"input_ids": self.joined(self.tensors["input_ids"]), "position_ids": self._positions()} | others
        if self._pictures is not None:
            tensors["image_rows"] = self.joined(self._pictures.rows)
        arguments = (
            tensors | {"cu_seq_lens_q": self.boundaries} if group is None else self._cut(tensors, group, options)
        )
        if arguments["position_ids"].dim() == 3:
            arguments["position_ids"] = arguments["position_ids"].movedim(2, 0)
        return arguments if self._pictures is None else arguments | self._pictures.seen_by(arguments["image_rows"])

    def checksums(self) -> dict[str, int]:
        """Of the batch's tensors and counts. One value stands for each token, and for each patch of an image."""
        sums = {}
        for name, value in self._batch.items():
            if isinstance(value, Tensor | int | float):
                x = torch.as_tensor(value).detach()
                x = x[:, :1] if name in PATCHES else x if name in READ or x.dim() < 3 else x.flatten(2)[..., :1]
                sums[name] = zlib.crc32(x.cpu().double().numpy().tobytes())
        return sums

    def _positions(self) -> Tensor:
        """[1, tokens], or [1, tokens, axes]."""
        if (given := self.tensors.get("position_ids")) is not None:
            return self.joined(given.movedim(0, 2) if given.dim() == 3 else given)
        counted = torch.arange(self.tokens, device="cpu") - self.boundaries[self._first.cumsum(0) - 1]
        return counted[None].to(self._device)

    def _cut(self, tensors: dict[str, Tensor], group: dist.ProcessGroup, options: Mapping[str, Any]) -> dict[str, Any]:
        if self.tokens < dist.get_world_size(group):
            raise ValueError(f"{self._op}: batch must have a token for each rank, got {self.tokens} tokens")
        if 0 in list(options.get("shard_sizes") or ()):
            raise ValueError(f"{self._op}: shard_sizes must give each rank a token, got {options['shard_sizes']}")
        context = build_cp_context(self.boundaries, group, **options)
        return {name: context.shard(x) for name, x in tensors.items()} | {"cp_context": context}


def on_every_rank(op: str, group: dist.ProcessGroup | None, make: Callable[[], Row]) -> Row:
    """`make()`. All ranks raise unless it succeeds on all, with the same batch."""
    if group is None:
        return make()
    reports: list[Any] = [None] * dist.get_world_size(group)
    try:
        row = make()
        checksums = row.checksums()
    except Exception as error:
        dist.all_gather_object(reports, str(error), group)
        raise
    dist.all_gather_object(reports, checksums, group)
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise ValueError(f"{op}: every rank's batch must be valid, got this on rank {rank}: {report}")
        if differing := sorted({name for name, _ in report.items() ^ reports[0].items()}):
            raise ValueError(
                f"{op}: every rank of the group must pass the same whole batch, got other {', '.join(differing)} on"
                f" rank {rank} than on rank 0"
            )
    return row


def _checked_tensors(op: str, batch: Mapping[str, Any]) -> dict[str, Tensor]:
    tensors = {name: batch.get(name) for name in _BY_TOKEN if name == "input_ids" or batch.get(name) is not None}
    checked: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, got {type(tensor).__name__}")
        checked[name], shape = tensor, checked.get("input_ids", tensor).shape
        own = (
            tensor.shape[1:] if name == "position_ids" and tensor.dim() == 3 and len(tensor) in (3, 4) else tensor.shape
        )
        shared = name == "position_ids" and own == (1, shape[-1])
        if len(own) != 2 or (own != shape and not shared):
            raise ValueError(f"{op}: {name} must have the batch's shape [B, T], got {list(tensor.shape)}")
    return checked


def _documents(op: str, tensors: dict[str, Tensor], cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """The tokens that are not padding, counted through the batch, and which of them start a document."""
    batch, length = tensors["input_ids"].shape
    mask = tensors.get("attention_mask")
    starts = find_starts(op, (batch, length), text_positions(tensors.get("position_ids")), mask)
    if cu_seqlens is None:
        return starts.real.flatten().nonzero()[:, 0], starts.first[starts.real]
    require_plain_mask(op, mask)
    first = first_tokens(op, cu_seqlens, batch * length)
    require_every_row(op, cu_seqlens, batch, length)
    return torch.arange(len(first), device="cpu"), first
