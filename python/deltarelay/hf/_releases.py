"""Whether a model is one that the switched layers compute."""

from __future__ import annotations

import importlib
import re
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from torch import nn

from ._documents import INDEXED_LAYER_TYPES, LAYER_TYPES
from ._families import Family, is_a
from ._forwards import parameter_names

OLDEST_RELEASE, NEWEST_RELEASE = (5, 17), (5, 27)
OLDEST_FOR_INDEXERS = 5, 27


def check_models(version: str, decoders: Sequence[tuple[Any, Family]]) -> None:
    """`version` is that of transformers."""
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    oldest, newest = (".".join(map(str, each)) for each in (OLDEST_RELEASE, NEWEST_RELEASE))
    if release < OLDEST_RELEASE:
        raise ValueError(f"enable: transformers must be release {oldest} or later, got {version}")
    for decoder, family in decoders:
        if family.indexed is not None and release < OLDEST_FOR_INDEXERS:
            needed = ".".join(map(str, OLDEST_FOR_INDEXERS))
            raise ValueError(
                f"enable: for {family.name}, transformers must be release {needed} or later, got {version}"
            )
        _check_configuration(decoder.config, LAYER_TYPES if family.indexed is None else INDEXED_LAYER_TYPES)
        is_tested = release <= NEWEST_RELEASE and family.layer.parts
        if not is_tested and (difference := _difference(decoder, family)):
            expected = f"as in transformers {newest}" if family.layer.parts else "as registered"
            raise ValueError(f"enable: {family.name} must be built {expected}, got {difference} in release {version}")
    if release > NEWEST_RELEASE:
        warnings.warn(
            f"deltarelay.hf was tested with transformers up to {newest}, not with {version}. The model's classes look"
            " as expected. To be sure, compare its logits on one document before and after enable",
            stacklevel=3,
        )


def source_of(layer: nn.Module) -> ModuleType:
    return importlib.import_module(type(layer).forward.__module__)


def _check_configuration(config: Any, layer_types: Sequence[str]) -> None:
    if getattr(config, "hidden_act", "silu") not in ("silu", "swish"):
        raise ValueError(f"enable: hidden_act must be 'silu' or 'swish', got {config.hidden_act!r}")
    if not getattr(config, "is_causal", True):
        raise ValueError("enable: the model must be causal, got is_causal = False")
    if unknown := set(config.layer_types) - set(layer_types):
        raise ValueError(f"enable: layer_types must be among {', '.join(layer_types)}, got {', '.join(unknown)}")


def _difference(decoder: Any, family: Family) -> str | None:
    """The first thing that is not as the switch assumes."""
    if missing := {"input_ids", "inputs_embeds", "attention_mask", "position_ids"} - set(parameter_names(decoder)):
        return f"a decoder without the argument {min(missing)}"
    recurrences, attentions = (
        [each for each in decoder.modules() if is_a(name, each)] for name in (family.recurrence, family.attention)
    )
    kinds = decoder.config.layer_types[: decoder.config.num_hidden_layers]
    if len(recurrences) != kinds.count("linear_attention") or len(recurrences) + len(attentions) != len(kinds):
        return f"{len(recurrences)} recurrent and {len(attentions)} attention layers of those classes for {len(kinds)}"
    for layer in attentions:
        if missing := {"ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"} - vars(source_of(layer)).keys():
            return f"attention without {min(missing)}"
        if family.indexed is not None:
            parts = family.indexed.parts.split()
            has_indexer = getattr(layer, "indexer", None) is not None  # Or else it shares another layer's choice.
            if other := _other_part(layer, [each for each in parts if has_indexer or "." not in each], parts):
                return f"an attention layer {other}"
    parts = family.layer.parts.split()
    for layer in recurrences:
        if other := _other_part(layer, parts or [family.layer.output], parts):
            return f"a recurrent layer {other}"
    return None


def _other_part(layer: nn.Module, needed: Sequence[str], allowed: Sequence[str]) -> str | None:
    """If nothing is listed as allowed, everything is."""
    names = [f"{name}." for name, _ in (*layer.named_parameters(), *layer.named_buffers())]
    for part in needed:
        if not any(name.startswith(f"{part}.") for name in names):
            return f"without {part}"
    for name in names if allowed else ():
        if not any(name.startswith(f"{part}.") for part in allowed):
            return f"with {name[:-1]}"
    return None
