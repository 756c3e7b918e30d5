"""Splits a model's calls behind a caller's back: each rank passes the whole batch, and gets the whole batch's results.

So a trainer's loss stays its own, and has the same value on all ranks of a group. Each holds a share of the gradient.
DDP and FSDP take the mean over all ranks, so that share is multiplied by the group's size. A call that is not split is
right too, since its whole gradient is on every rank.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from .._context import Context
from .._tracing import untraced
from ._cache import cache_among
from ._documents import IGNORED_LABEL, next_labels
from ._forwards import parameter_names
from ._routers import Routers
from ._row import Row
from ._sharding import REDUNDANT, common_row, shard_of
from ._switch import language_models

OP = "context_parallel"


class Cut(NamedTuple):
    """How one call was split."""

    row: Row
    context: Context
    group: dist.ProcessGroup

    def shard(self, x: Tensor) -> Tensor:
        return self.context.shard(self.row.joined(x))

    def gathered(self, local: Tensor) -> Tensor:
        """[B, T, ...], with 0 in padding."""
        return self.row.spread(self.context.gather(self._weighted(local)))

    def summed(self, share: Tensor) -> Tensor:
        total, share = share.detach().clone(), self._weighted(share)
        dist.all_reduce(total, group=self.group)
        return total + (share - share.detach())

    def _weighted(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            x, ranks = x.view_as(x), dist.get_world_size(self.group)
            x.register_hook(lambda gradient: gradient if gradient is None else gradient * ranks)
        return x


class ShardLogits(NamedTuple):
    """Stands in for the logits where only `Smoother` reads them."""

    local: Tensor
    cut: Cut


class Smoother:
    """Trainer's label smoothing, on each rank's own logits."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock

    def __call__(self, output: Any, labels: Tensor, shift_labels: bool = False, num_items_in_batch: Any = None) -> Any:
        logits, ignored = output["logits"], self.stock.ignore_index
        if not isinstance(logits, ShardLogits):
            return self.stock(output, labels, shift_labels, num_items_in_batch)
        targets = next_labels(labels, ignored) if shift_labels else labels
        count = (targets != ignored).sum() if num_items_in_batch is None else num_items_in_batch
        return logits.cut.summed(self.stock({"logits": logits.local}, logits.cut.shard(targets), False, count))


class WholeCalls:
    def __init__(self, group: dist.ProcessGroup, options: Mapping[str, Any]) -> None:
        self._group, self._options = group, options
        self._call: tuple[Cut, dict[str, Any], Routers] | None = None
        self._undo = ExitStack()  # Ends a split call.

    @contextmanager
    def of(self, model: nn.Module, *, reads_logits: bool, smooths: bool) -> Iterator[None]:
        """`model` is the outermost wrapper, since PEFT calls the forward within it past any hook.

        Unless the caller `reads_logits`, a call with labels returns none, and one for `Smoother` only this rank's.
        """
        self._model, self._reads_logits, self._smooths = language_models(model)[0], reads_logits, smooths
        before = model.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True)
        with before, model.register_forward_hook(self._after), self._undo:
            yield

    def _before(self, _: nn.Module, given: tuple[Any, ...], arguments: dict[str, Any]) -> Any:
        return untraced(self._split, given, arguments)

    def _after(self, _: nn.Module, given: tuple[Any, ...], result: Any) -> Any:
        return untraced(self._join, result)

    def _split(self, given: tuple[Any, ...], arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        self._undo.close()
        arguments = dict(zip(parameter_names(self._model), given, strict=False)) | arguments
        if cache_among(arguments) is not None:  # A step of `generate`.
            return (), arguments
        for name in ("logits_to_keep", "support_ids", "score_ids", "cp_context"):
            if isinstance(arguments.get(name), Tensor) or arguments.get(name):
                raise ValueError(f"{OP}: the model must be called on the whole batch, for every token, got {name}")
        batch = {name: x for name, x in arguments.items() if isinstance(x, Tensor) or name == "num_items_in_batch"}
        ignored = arguments.get("ignore_index", IGNORED_LABEL)
        if "labels" in batch and "shift_labels" not in batch:  # Along the rows, as on one rank.
            batch["shift_labels"] = next_labels(batch["labels"], ignored)
        if "shift_labels" in batch and batch.get("num_items_in_batch") is None:
            batch["num_items_in_batch"] = (batch["shift_labels"] != ignored).sum()
        row = common_row(OP, self._model, batch, self._group)
        if row.tokens < dist.get_world_size(self._group):
            return (), arguments
        shard, routers = shard_of(row, batch, self._group, self._options), Routers()
        if Routers.are_read(self._model, arguments):
            shard["cp_routers"] = routers
        self._call = Cut(row, shard["cp_context"], self._group), arguments, routers
        self._undo.callback(setattr, self, "_call", None)
        self._scale_noise(shard["input_ids"].shape[1] / batch["input_ids"].shape[1])
        others = {name: x for name, x in arguments.items() if name not in (*batch, *REDUNDANT)}
        return (), others | shard | {"return_dict": True}

    def _scale_noise(self, share: float) -> None:
        """NEFTune divides its noise by the root of a row's length."""
        embeddings = self._model.get_input_embeddings()
        if (alpha := getattr(embeddings, "neftune_noise_alpha", None)) is not None:
            embeddings.neftune_noise_alpha = alpha * share**0.5
            self._undo.callback(setattr, embeddings, "neftune_noise_alpha", alpha)

    def _join(self, result: Any) -> Any:
        if self._call is None:
            return result
        cut, arguments, routers = self._call
        self._undo.close()
        fields = dict(routers.shared(result, self._model, self._group))
        if not self._reads_logits:
            fields.pop("router_logits", None)
            if "loss" in fields:
                fields.pop("logits", None)
            elif self._smooths:
                fields["logits"] = ShardLogits(fields["logits"], cut)
        # TRL's head scores all tokens but a row's last, unless it gets the labels shifted.
        tokens = -1 if arguments.get("fused_lm_head") and arguments.get("shift_labels") is None else None
        result = type(result)(**{name: _whole(cut, name, value, tokens) for name, value in fields.items()})
        return result.to_tuple() if arguments.get("return_dict") is False else result


def _whole(cut: Cut, name: str, value: Any, tokens: int | None) -> Any:
    if type(value) is tuple:
        return tuple(_whole(cut, name, each, tokens) for each in value)
    if not isinstance(value, Tensor):
        return value
    if name in ("loss", "aux_loss"):
        return cut.summed(value)
    return cut.gathered(value[None]).flatten(0, 1) if name == "router_logits" else cut.gathered(value)[:, :tokens]
