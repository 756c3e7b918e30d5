"""The forward of a model with a head under `low_memory`."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._tracing import untraced
from ._documents import IGNORED_LABEL, OP, next_labels
from ._forwards import Forward
from ._head import sliced_loss, through_head
from ._routers import router_weight


def language_model_forward(
    stock: Forward, names: tuple[str, ...], model: Any, decoder: Any, /, *given: Any, **arguments: Any
) -> Any:
    """`names` are those of the stock forward's positional parameters."""
    named = dict(zip(names, given, strict=False)) | arguments
    switch = vars(decoder).get("_deltarelay_switch")  # Within another package's wrapper, this forward outlasts it.
    if switch is None or not switch.low_memory or named.get("labels") is None:
        return stock(*given, **arguments)
    if named.get("skip_logits") is False or named.get("fused_lm_head"):  # With the latter, TRL slices the head.
        return stock(*given, **arguments)
    return untraced(_with_loss, stock, model, switch.logit_tokens, named)


def _with_loss(stock: Forward, model: Any, size: int, arguments: dict[str, Any]) -> Any:
    """The stock forward runs without labels, and its head gives the loss in place of the logits."""
    if getattr(model.loss_function, "__name__", None) != "ForCausalLMLoss":
        raise ValueError(f"{OP}: with low_memory, loss_function must be transformers' own, got {model.loss_function!r}")
    targets, count = _targets(arguments)
    as_tuple = arguments.pop("return_dict", None) is False
    arguments.pop("skip_logits", None)  # Liger's forward would ask for the labels.
    call = partial(stock, **arguments | {"use_cache": False}, return_dict=True)
    result, loss = through_head(model.lm_head, partial(sliced_loss, targets, size, count), call)
    if result.get("aux_loss") is not None:
        loss = loss + router_weight(model) * result.aux_loss.to(loss.device)
    result = type(result)(**{**result, "loss": loss, "logits": None})
    return result.to_tuple() if as_tuple else result


def _targets(arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Takes the loss's keywords out of `arguments`. Returns each token's target, and what divides the sum."""
    labels, targets = arguments.pop("labels"), arguments.pop("shift_labels", None)
    count, ignored = arguments.pop("num_items_in_batch", None), arguments.pop("ignore_index", IGNORED_LABEL)
    if targets is None:
        targets = next_labels(labels, ignored)
    counted = targets != ignored
    # Any other negative label becomes one past the vocabulary, which is refused in the same way.
    targets = torch.where(counted, targets.masked_fill(targets < 0, torch.iinfo(targets.dtype).max), -1)
    return targets, counted.sum() if count is None else torch.as_tensor(count)
