"""Context parallelism for transformers' `Trainer` and its subclasses."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from torch import nn

from ._replicas import group_ranks
from ._switch import enable, language_models, switch_of
from ._whole_calls import OP, Smoother, WholeCalls

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object


@cache
def context_parallel(trainer: type) -> type:
    """A subclass of `transformers.Trainer`, `trl.SFTTrainer` or a subclass of those, which splits each batch's tokens.

    Its constructor enables the model unless that has been done, and takes two more keywords:

        cp_size: so many consecutive ranks share a batch. The groups are data-parallel, by DDP or FSDP.
        cp_options: passed to `build_cp_context`: `layout`, `method` and so on.
    """
    if not (isinstance(trainer, type) and issubclass(trainer, importlib.import_module("transformers").Trainer)):
        raise TypeError(f"{OP}: trainer must be transformers.Trainer or a subclass of it, got {trainer!r}")
    if issubclass(trainer, _ContextParallel):
        return trainer
    return type(trainer.__name__, (_ContextParallel, trainer), {"__doc__": trainer.__doc__})


class _ContextParallel(Trainer):  # type: ignore[misc]
    """The stock trainer sees a group's ranks as replicas that happen to draw the same batches. Its means are then right
    as they are, and only its counts need dividing."""

    def __init__(self, *given: Any, cp_size: int = 1, cp_options: Mapping[str, Any] | None = None, **others: Any):
        if not isinstance(cp_size, int) or cp_size < 1:
            raise ValueError(f"{OP}: cp_size must be a positive integer, got {cp_size!r}")
        self.cp_size, self._cp_options = cp_size, dict(cp_options or {})
        self._whole_calls: WholeCalls | None = None
        super().__init__(*given, **others)
        if cp_size > 1 and self.args.train_sampling_strategy == "batch_rebalance":
            raise ValueError(f"{OP}: train_sampling_strategy must not deal to every rank, got 'batch_rebalance'")
        if cp_size > 1 and self.label_smoother is not None:
            self.label_smoother: Any = Smoother(self.label_smoother)
        if self._whole_calls is not None and self.compute_loss_func is not None:
            self.compute_loss_func: Any = partial(self._whole_calls.loss_of, self.compute_loss_func)
        _enable(self.model)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.cp_size > 1:
            copies = self.cp_size if self.args.average_tokens_across_devices else 1
            self._whole_calls = WholeCalls(group_ranks(self.accelerator, self.cp_size), self._cp_options, copies)
            as_objects = self.args.eval_use_gather_object
            self.gather_function = partial(self.accelerator.gather_for_metrics, use_gather_object=as_objects)

    def call_model_init(self, *given: Any, **others: Any) -> nn.Module:
        return _enable(super().call_model_init(*given, **others))

    def training_step(self, model: nn.Module, *given: Any, **others: Any) -> Any:
        with self._splitting(model, predicts=False):
            return super().training_step(model, *given, **others)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *given: Any, **others: Any
    ) -> Any:
        with self._splitting(model, predicts=not prediction_loss_only):
            return super().prediction_step(model, inputs, prediction_loss_only, *given, **others)

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(super().get_total_train_batch_size(args) // self.cp_size)

    def floating_point_ops(self, inputs: Any) -> float:
        return float(super().floating_point_ops(inputs) / self.cp_size)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        before = self.state.num_input_tokens_seen
        super()._track_num_input_tokens(inputs)
        self.state.num_input_tokens_seen = before + (self.state.num_input_tokens_seen - before) // self.cp_size

    def _splitting(self, model: nn.Module, predicts: bool) -> AbstractContextManager[None]:
        if self._whole_calls is None:
            return nullcontext()
        _enable(model)
        is_stock = self.compute_loss.__module__.partition(".")[0] in ("transformers", "trl")
        reads_logits = predicts or self.compute_loss_func is not None or not is_stock
        return self._whole_calls.of(model, reads_logits=reads_logits, smooths=self.label_smoother is not None)


def _enable(model: nn.Module) -> nn.Module:
    switch = switch_of(OP, model)
    if len(language_models(model)) != 1:
        raise ValueError(f"{OP}: model must be a language model with one lm_head, got {type(model).__name__}")
    if switch is not None and switch.group is not None:
        raise ValueError(f"{OP}: model must be enabled without a group, since cp_size makes the groups, got one with")
    return enable(model) if switch is None else model
