"""Switches one model's layers, and switches them back. Only attributes of its module objects change."""

from __future__ import annotations

import copy
import importlib
import inspect
import re
from collections.abc import Callable, Iterator
from functools import partial, update_wrapper
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch import nn

from ._attention import IMPLEMENTATION, StockAttention, attention_forward
from ._decoder import decoder_forward
from ._families import FAMILIES, Family
from ._recurrence import recurrence_forward

Model = TypeVar("Model", bound=nn.Module)

OLDEST_RELEASE, NEWEST_RELEASE = (5, 17), (5, 27)


class Switch(NamedTuple):
    """Kept on a switched decoder."""

    group: dist.ProcessGroup | None


def enable(model: Model, *, group: dist.ProcessGroup | None = None) -> Model:
    """Switches a model to deltarelay's convolution, recurrence and attention, and returns it.

    Documents in a packed row then never see each other. Their boundaries come from `position_ids` or `cu_seq_lens_q`.
    The weights, the configuration and all other models stay as they are.

    Args:
        model: a Qwen3-Next, Qwen3.5, Kimi Linear or OLMo Hybrid model of transformers, or a module that holds one.
        group: split each call's tokens over this process group; see `shard_batch`. None splits nothing.
    """
    decoders = _decoders("enable", model)
    transformers = importlib.import_module("transformers")
    _check_release(transformers.__version__)
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"enable: group must be a process group that holds this rank, or None, got {group!r}")
    for decoder, _ in decoders:
        if decoder.config.hidden_act not in ("silu", "swish"):
            raise ValueError(f"enable: hidden_act must be 'silu' or 'swish', got {decoder.config.hidden_act!r}")
        if not getattr(decoder.config, "is_causal", True):
            raise ValueError("enable: the model must be causal, got is_causal = False")

    disable(model)
    transformers.AttentionInterface.register(IMPLEMENTATION, attention_forward)
    for decoder, family in decoders:
        for layer in decoder.modules():
            if family.defines(family.recurrence, layer):
                _replace_forward(layer, partial(recurrence_forward, layer, family))
            elif family.defines(family.attention, layer):
                _switch_attention(layer, family)
        stock = getattr(decoder, _forward_name(decoder))
        names = tuple(inspect.signature(type(decoder).forward).parameters)[1:]
        _replace_forward(decoder, update_wrapper(partial(decoder_forward, stock, names, group), stock, updated=()))
        decoder._deltarelay_switch = Switch(group)
    return model


def disable(model: Model) -> Model:
    """Undoes `enable`, and returns the model."""
    for decoder, _ in _decoders("disable", model):
        for module in decoder.modules():
            attributes = vars(module)
            attributes.pop("_deltarelay_switch", None)
            if "_deltarelay_stock" in attributes:
                module.config = attributes.pop("_deltarelay_stock").layer.config
            if "_deltarelay_forward" in attributes:
                name = _forward_name(module)
                attributes[name] = attributes.pop("_deltarelay_forward") or type(module).forward.__get__(module)
                if name == "forward" and attributes[name] == type(module).forward.__get__(module):
                    del attributes[name]
    return model


def switches(op: str, model: nn.Module) -> Iterator[Switch | None]:
    return (vars(decoder).get("_deltarelay_switch") for decoder, _ in _decoders(op, model))


def _decoders(op: str, model: nn.Module) -> list[tuple[Any, Family]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{op}: model must be a torch.nn.Module, got {type(model).__name__}")
    found = [(each, family) for each in model.modules() for family in FAMILIES if family.defines(family.decoder, each)]
    if not found:
        raise ValueError(
            f"{op}: model must be one of transformers' {', '.join(family.folder for family in FAMILIES)},"
            f" got {type(model).__module__}.{type(model).__name__}"
        )
    return found


def _check_release(version: str) -> None:
    if not OLDEST_RELEASE <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST_RELEASE:
        oldest, newest = (".".join(map(str, each)) for each in (OLDEST_RELEASE, NEWEST_RELEASE))
        raise ValueError(f"enable: transformers must be a release from {oldest} to {newest}, got {version}")


def _forward_name(module: nn.Module) -> str:
    """accelerate wraps the forward, and keeps the inner one under another name."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    attributes, name = vars(module), _forward_name(module)
    attributes["_deltarelay_forward"], attributes[name] = attributes.get(name), forward


def _switch_attention(layer: Any, family: Family) -> None:
    """The layer gets a configuration of its own, since other models may share the model's."""
    source = importlib.import_module(family.module)
    layer._deltarelay_stock = StockAttention(
        copy.copy(layer), source.ALL_ATTENTION_FUNCTIONS, source.eager_attention_forward
    )
    layer.config = copy.copy(layer.config)
    layer.config._attn_implementation = IMPLEMENTATION
