"""The function that transformers' `AttentionInterface` calls for a switched layer."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._attention import varlen_attention
from .._latent_attention import latent_attention
from ._documents import OP, Documents
from ._latent import expanded, expansion_weight
from ._slices import Before, Slice

IMPLEMENTATION = "deltarelay"


class StockAttention(NamedTuple):
    """What a layer falls back on where transformers has made the mask: after a cached prefix, for instance."""

    layer: nn.Module  # A shallow copy, with the model's own configuration.
    functions: Any  # transformers' registry.
    eager: Callable[..., Any]


def attention_forward(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout: float = 0.0, **others: Any
) -> tuple[Tensor, Any]:
    """The inputs are [B, heads, T, size], and the output is [B, T, heads, size].

    A latent layer passes the two parts of its compact keys as `key` and `value`.
    """
    if not isinstance(mask, Documents | Slice):
        stock = layer._deltarelay_stock
        function = stock.functions.get_interface(stock.layer.config._attn_implementation, stock.eager)
        stock.layer.training = layer.training
        result: tuple[Tensor, Any] = function(
            stock.layer, query, *expanded(layer, key, value), mask, dropout=dropout, **others
        )
        return result
    if dropout:
        raise ValueError(f"{OP}: attention_dropout must be 0 in training, got {dropout}")
    for name in ("softcap", "s_aux", "position_bias"):
        if others.get(name) is not None:
            raise ValueError(f"{OP}: attention must be a plain softmax, got one with {name}")
    window = others.get("sliding_window")
    options: dict[str, Any] = {
        "causal": True,
        "scale": others.get("scaling"),
        "window": (None if window is None else window - 1, None),
    }
    is_split = isinstance(mask, Before) or (isinstance(mask, Documents) and mask.context is not None)
    batch, _, tokens, _ = query.shape

    def inputs() -> tuple[Callable[..., Any], list[Tensor]]:
        """An op, and its tensors [B, T, ...]. Under autocast, rotary embeddings widen the queries and keys."""
        if is_split and (weight := expansion_weight(layer)) is not None:
            latent = torch.cat([key, value], 3).squeeze(1)
            return partial(latent_attention, weight=weight, **options), [query.transpose(1, 2), latent]
        k, v = expanded(layer, key, value)
        # A static cache returns all of its room.
        return partial(varlen_attention, **options), [
            x[:, :, :tokens].transpose(1, 2).to(v.dtype) for x in (query, k, v)
        ]

    if not isinstance(mask, Documents):
        return mask.attend(inputs, options["window"][0]), None
    op, tensors = inputs()
    boundaries = {} if is_split else {"cu_seqlens_q": mask.boundaries_on(query.device)}
    output = op(*(x.flatten(0, 1) for x in tensors), **boundaries, cp_context=mask.context)
    return output.unflatten(0, (batch, tokens)), None
