"""Qwen4's per-layer embeddings of n-grams, which read earlier tokens twice: for their ids, and in a convolution."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._convolution import causal_conv1d
from ._documents import Documents
from ._forwards import Forward, own_parameter
from ._slices import Slice, as_one_row
from ._windows import meet, windows

KEYWORD = "ple_input_ids"


def has_ngrams(decoder: Any) -> bool:
    return bool(getattr(decoder.config, "ple_layer_ids", None))


def ngram_ids(decoder: Any, documents: Documents, arguments: dict[str, Any]) -> Tensor:
    """[B, T, n]: the tokens up to each one, with the end-of-text token before the start of its document."""
    ids = arguments.get("input_ids") if arguments.get(KEYWORD) is None else arguments[KEYWORD]
    if ids is None:
        ids = decoder.reverse_embedding(arguments["inputs_embeds"])
    where = {"cu_seqlens": documents.boundaries_on(ids.device), "cp_context": documents.context}
    ends = decoder.config.eos_token_id
    end: int = ends[0] if isinstance(ends, list) else ends
    # float32 holds a vocabulary's ids exactly.
    shifted = windows((ids - end).float().reshape(1, -1, 1), decoder.config.ngram_size, **where)
    return shifted.view(*ids.shape, -1).long() + end


class _EarlierTokens:
    """Stands in for a cache, so that each token is a row of its own that continues from its predecessors."""

    def __init__(self, ids: Tensor) -> None:
        self._ids = ids

    def get_conv_state(self, *_: Any, **__: Any) -> Tensor:
        return self._ids

    def update_conv_state(self, *_: Any, **__: Any) -> None:
        """Nothing comes after."""


def ngram_forward(stock: Forward, names: tuple[str, ...], layer: Any, /, *given: Any, **arguments: Any) -> Any:
    """`input_ids` are those of `ngram_ids`, or None where the result has been added already."""
    named = dict(zip(names, given, strict=False)) | arguments
    mask, hidden = named.get("conv_mask"), named["hidden_states"]
    if not isinstance(mask, Documents | Slice):
        return stock(*given, **arguments)
    if named["input_ids"] is None:
        return 0
    ids, streams = named["input_ids"].flatten(0, 1), (layer.hc_count, layer.hidden_size)
    embedded = layer.ple_embedding(ids[:, -1:], _EarlierTokens(ids[:, :-1])).transpose(0, 1)
    keys, queries = layer.norm_key(layer.key_proj(embedded)), layer.norm_query(as_one_row(hidden))
    match = (keys * queries).unflatten(2, streams).sum(3, keepdim=True) * layer.hidden_size**-0.5
    gate = (match.sign() * match.abs().clamp_min(1e-6).sqrt()).sigmoid()
    values = (gate * layer.value_proj(embedded).unsqueeze(2)).flatten(2)
    convolved, _ = meet(mask, hidden.device, lambda: [layer.norm_conv(values)], partial(_convolve, layer.conv1d))
    return (values + convolved).view(hidden.shape)


def _convolve(module: Any, x: Tensor, **where: Any) -> Any:
    """Zeros between the taps stand for the dilation."""
    gap = module.dilation[0] - 1
    taps = torch.nn.functional.pad(own_parameter(module, "weight").transpose(1, 2), (gap, 0)).flatten(1)[:, gap:]
    return causal_conv1d(x, taps, own_parameter(module, "bias"), activation="silu", **where)


def one_mask_forward(stock: Forward, _: tuple[str, ...], /, *given: Any, **arguments: Any) -> Any:
    """Qwen4's decoder reads the values of its `conv_mask`. So it gets none, and each layer takes attention's."""
    if isinstance(arguments.get("attention_mask"), Documents | Slice):
        arguments["conv_mask"] = arguments["attention_mask"]
    return stock(*given, **arguments)
