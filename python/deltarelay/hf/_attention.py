"""The function that transformers' `AttentionInterface` calls for a switched layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._attention import varlen_attention
from ._documents import OP, Documents
from ._slices import Slice

IMPLEMENTATION = "deltarelay"


class StockAttention(NamedTuple):
    """What a layer falls back on where transformers has made the mask: after a cached prefix, for instance."""

    layer: nn.Module  # A shallow copy, with the model's own configuration.
    functions: Any  # transformers' registry.
    eager: Callable[..., Any]


def attention_forward(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout: float = 0.0, **others: Any
) -> tuple[Tensor, Any]:
    """The inputs are [B, heads, T, size], and the output is [B, T, heads, size]."""
    if not isinstance(mask, Documents | Slice):
        stock = layer._deltarelay_stock
        function = stock.functions.get_interface(stock.layer.config._attn_implementation, stock.eager)
        stock.layer.training = layer.training
        result: tuple[Tensor, Any] = function(stock.layer, query, key, value, mask, dropout=dropout, **others)
        return result
    if dropout:
        raise ValueError(f"{OP}: attention_dropout must be 0 in training, got {dropout}")
    for name in ("softcap", "s_aux", "position_bias"):
        if others.get(name) is not None:
            raise ValueError(f"{OP}: attention must be a plain softmax, got one with {name}")
    scale, window = others.get("scaling"), others.get("sliding_window")
    reach = None if window is None else window - 1
    batch, _, tokens, _ = query.shape
    # A static cache returns all of its room. Under autocast, rotary embeddings widen the queries and keys.
    q, k, v = (x[:, :, :tokens].transpose(1, 2).to(value.dtype) for x in (query, key, value))
    if not isinstance(mask, Documents):
        return mask.attend(q, k, v, scale, reach), None
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    output = varlen_attention(
        q, k, v, mask.boundaries_on(q.device), causal=True, window=(reach, None), scale=scale, cp_context=mask.context
    )
    assert isinstance(output, Tensor)
    return output.unflatten(0, (batch, tokens)), None
