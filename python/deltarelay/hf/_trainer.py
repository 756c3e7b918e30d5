"""Context parallelism for transformers' `Trainer` and its subclasses."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ._forwards import Forward
from ._layers import is_sharded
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
    """Within a step, the stock trainer and its subclasses see one process for each group, which runs whole batches."""

    def __init__(self, *given: Any, cp_size: int = 1, cp_options: Mapping[str, Any] | None = None, **others: Any):
        if not isinstance(cp_size, int) or cp_size < 1:
            raise ValueError(f"{OP}: cp_size must be a positive integer, got {cp_size!r}")
        self.cp_size, self._cp_options = cp_size, dict(cp_options or {})
        super().__init__(*given, **others)
        _enable(self.model)
        # On the object, these also surround the steps of a subclass that does not call its base's.
        self.prediction_step: Any = partial(self._predict, self.prediction_step)
        if cp_size > 1:
            _check(self.model, self.args)
            self.training_step: Any = partial(self._train, self.training_step)
            self.label_smoother: Any = self.label_smoother and Smoother(self.label_smoother)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.cp_size > 1:
            self._whole_calls = WholeCalls(group_ranks(self.accelerator, self.cp_size), self._cp_options)
            as_objects = self.args.eval_use_gather_object
            self.gather_function = partial(self.accelerator.gather_for_metrics, use_gather_object=as_objects)

    def call_model_init(self, *given: Any, **others: Any) -> nn.Module:
        return _enable(super().call_model_init(*given, **others))

    def train(self, *given: Any, **others: Any) -> Any:
        if self.model_wrapped is self.model and not self.is_fsdp_enabled:
            self.model._is_accelerate_prepared = False  # After `evaluate`, accelerate would not add DDP.
        return super().train(*given, **others)

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(super().get_total_train_batch_size(args) // self.cp_size)

    def floating_point_ops(self, inputs: Any) -> float:
        return float(super().floating_point_ops(inputs) / self.cp_size)

    def _train(self, step: Forward, model: nn.Module, *given: Any, **others: Any) -> Any:
        if not any(is_sharded(each) or isinstance(each, DistributedDataParallel) for each in model.modules()):
            raise RuntimeError(
                f"{OP}: the model must be under DDP or FSDP, which add the ranks' gradients, got neither"
            )
        with self._splitting(model, predicts=False):
            return step(model, *given, **others)

    def _predict(
        self, step: Forward, model: nn.Module, inputs: Any, prediction_loss_only: bool, *given: Any, **others: Any
    ) -> Any:
        switch = switch_of(OP, model)
        if switch is not None and switch.low_memory and not prediction_loss_only:
            inputs = {**inputs, "skip_logits": False}
        with self._splitting(model, predicts=not prediction_loss_only) if self.cp_size > 1 else nullcontext():
            return step(model, inputs, prediction_loss_only, *given, **others)

    @contextmanager
    def _splitting(self, model: nn.Module, predicts: bool) -> Iterator[None]:
        _enable(model)
        is_stock = self.compute_loss.__module__.partition(".")[0] in ("transformers", "trl")
        reads_logits = predicts or self.compute_loss_func is not None or not is_stock
        whole_calls = self._whole_calls.of(model, reads_logits=reads_logits, smooths=self.label_smoother is not None)
        with self.accelerator.counting_replicas(), whole_calls:
            yield


def _check(model: Any, arguments: Any) -> None:
    if arguments.train_sampling_strategy == "batch_rebalance":
        raise ValueError(f"{OP}: train_sampling_strategy must not deal to every rank, got 'batch_rebalance'")
    if hasattr(arguments, "num_generations"):
        raise ValueError(f"{OP}: the trainer must not sample its batches, got {type(arguments).__name__}")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise ValueError(f"{OP}: an adapter must not add tokens, got {type(model.active_peft_config).__name__}")


def _enable(model: nn.Module) -> nn.Module:
    switch = switch_of(OP, model)
    if len(language_models(model)) != 1:
        raise ValueError(f"{OP}: model must be a language model with one lm_head, got {type(model).__name__}")
    if switch is not None and switch.group is not None:
        raise ValueError(f"{OP}: model must be enabled without a group, since cp_size makes the groups, got one with")
    return enable(model) if switch is None else model
