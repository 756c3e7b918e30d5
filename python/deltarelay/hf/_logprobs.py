"""The log-probability of each token of a batch, for preference and reinforcement learning."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from ._documents import IGNORED_LABEL
from ._forwards import parameter_names
from ._head import sliced_logprobs, through_head
from ._row import READ, Row, on_every_rank
from ._switch import language_models, switch_of

_OP = "token_logprobs"


def token_logprobs(model: nn.Module, batch: Mapping[str, Any], *, temperature: float = 1.0, **options: Any) -> Tensor:
    """Each token's log-probability given those before it in its document, without all the logits at once.

    Under a group, every rank passes the same whole batch and gets the whole result. All must then compute the same
    loss from it, and their gradients sum to the whole.

    Args:
        model: one that has been through `enable`.
        batch: as for `shard_batch`. Only `input_ids`, images and what marks the documents are read.
        temperature: divides the logits.
        options: under a group, passed to `build_cp_context`.

    Returns:
        float32 [B, T], which is 0 at a document's first token and in padding.
    """
    switch, owners = switch_of(_OP, model), language_models(model)
    if switch is None or len(owners) != 1:
        raise ValueError(f"{_OP}: model must have one lm_head and have been through enable, got one that has not")
    if not 0 < temperature < math.inf:
        raise ValueError(f"{_OP}: temperature must be positive and finite, got {temperature}")
    if options and switch.group is None:
        raise ValueError(f"{_OP}: {', '.join(options)} must come with enable(model, group=...), got no group")
    row = on_every_rank(_OP, switch.group, partial(_checked_row, owners[0], batch))
    targets = row.shifted(row.joined(row.tensors["input_ids"]), IGNORED_LABEL)
    inputs = row.arguments({"targets": targets}, switch.group, options)

    function = partial(sliced_logprobs, inputs.pop("targets"), switch.logit_tokens, temperature)
    _, logprobs = through_head(owners[0].lm_head, function, partial(model, **inputs, use_cache=False, return_dict=True))
    if switch.group is not None:
        logprobs = inputs["cp_context"].gather(logprobs)
    return row.spread(logprobs.roll(1, 1))


def _checked_row(model: nn.Module, batch: Mapping[str, Any]) -> Row:
    row = Row(_OP, batch, model)
    for name in parameter_names(model):
        if isinstance(batch.get(name), Tensor) and name not in (*READ, "mm_token_type_ids"):
            raise ValueError(f"{_OP}: batch must hold its text as input_ids, and its images as patches, got {name}")
    if row.tokens == 0:
        raise ValueError(f"{_OP}: batch must have a token, got only padding")
    return row
