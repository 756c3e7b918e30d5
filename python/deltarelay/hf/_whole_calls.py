"""Splits a model's calls behind a caller's back: each rank passes the whole batch, and gets the whole batch's results.

So a trainer's loss stays its own, and has the same value on all ranks of a group. To the trainer they are replicas with
equal batches, whose gradients it averages. Each holds a share of the gradient, so that share is multiplied by their
number. A call that is not split is right too, since its whole gradient is on every rank.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from .._context import Context
from .._tracing import untraced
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
    """`num_items_in_batch` counts each label `copies` times. A trainer that has summed it over all ranks
    multiplies the loss by their number, which is right only for the terms that the count divides."""

    def __init__(self, group: dist.ProcessGroup, options: Mapping[str, Any], copies: int) -> None:
        self._group, self._options, self._copies, self._divisor = group, options, copies, 1
        self._call: tuple[Cut, dict[str, Any], Routers] | None = None

    def loss_of(self, function: Callable[..., Tensor], *given: Any, num_items_in_batch: Any = None) -> Tensor:
        """For a caller's `compute_loss_func`."""
        if num_items_in_batch is None:
            return function(*given, num_items_in_batch=None)
        return function(*given, num_items_in_batch=num_items_in_batch // self._copies) / self._copies

    @contextmanager
    def of(self, model: nn.Module, *, reads_logits: bool, smooths: bool) -> Iterator[None]:
        """`model` is the outermost wrapper, since PEFT calls the forward within it past any hook.

        Unless the caller `reads_logits`, a call with labels returns none, and one for `Smoother` only this rank's.
        """
        self._model, self._reads_logits, self._smooths = language_models(model)[0], reads_logits, smooths
        before = model.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True)
        with before, model.register_forward_hook(self._after):
            try:
                yield
            finally:
                self._call = None

    def _before(self, _: nn.Module, given: tuple[Any, ...], arguments: dict[str, Any]) -> Any:
        return untraced(self._split, given, arguments)

    def _after(self, _: nn.Module, given: tuple[Any, ...], result: Any) -> Any:
        result = untraced(self._join, result)
        if self._divisor > 1 and result.get("loss") is not None:
            result["loss"] = result["loss"] / self._divisor
        return result.to_tuple() if self._as_tuple else result

    def _split(self, given: tuple[Any, ...], arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        self._call, arguments = None, dict(zip(parameter_names(self._model), given, strict=False)) | arguments
        for name in ("logits_to_keep", "support_ids", "score_ids", "cp_context"):
            if isinstance(arguments.get(name), Tensor) or arguments.get(name):
                raise ValueError(f"{OP}: the model must be called on the whole batch, for every token, got {name}")
        self._as_tuple, arguments["return_dict"] = arguments.get("return_dict") is False, True
        self._divisor = 1 if arguments.get("num_items_in_batch") is None else self._copies
        if self._divisor > 1:
            arguments["num_items_in_batch"] = arguments["num_items_in_batch"] // self._divisor
        batch = {name: x for name, x in arguments.items() if isinstance(x, Tensor) or name == "num_items_in_batch"}
        if "labels" in batch and "shift_labels" not in batch:  # Along the rows, as on one rank.
            batch["shift_labels"] = next_labels(batch["labels"], arguments.get("ignore_index", IGNORED_LABEL))
        if "shift_labels" in batch and batch.get("num_items_in_batch") is None:
            batch["num_items_in_batch"] = (batch["shift_labels"] != arguments.get("ignore_index", IGNORED_LABEL)).sum()
        row = common_row(OP, self._model, batch, self._group)
        if row.tokens < dist.get_world_size(self._group):
            return (), arguments
        shard, routers = shard_of(row, batch, self._group, self._options), Routers()
        if Routers.are_read(self._model, arguments):
            shard["cp_routers"] = routers
        self._call = Cut(row, shard["cp_context"], self._group), arguments, routers
        others = {name: x for name, x in arguments.items() if name not in (*batch, *REDUNDANT)}
        return (), others | shard

    def _join(self, result: Any) -> Any:
        if self._call is None:
            return result
        (cut, arguments, routers), self._call = self._call, None
        fields = dict(routers.shared(result, self._model, self._group))
        if not self._reads_logits:
            fields.pop("router_logits", None)
            if "loss" in fields:
                fields.pop("logits", None)
            elif self._smooths:
                fields["logits"] = ShardLogits(fields["logits"], cut)
        # TRL's head scores all tokens but a row's last, unless it gets the labels shifted.
        tokens = -1 if arguments.get("fused_lm_head") and arguments.get("shift_labels") is None else None
        return type(result)(**{name: _whole(cut, name, value, tokens) for name, value in fields.items()})


def _whole(cut: Cut, name: str, value: Any, tokens: int | None) -> Any:
    if type(value) is tuple:
        return tuple(_whole(cut, name, each, tokens) for each in value)
    if not isinstance(value, Tensor):
        return value
    if name in ("loss", "aux_loss"):
        return cut.summed(value)
    return cut.gathered(value[None]).flatten(0, 1) if name == "router_logits" else cut.gathered(value)[:, :tokens]
