"""Switches one model's layers, and switches them back. Only attributes of its module objects change."""

from __future__ import annotations

import copy
import importlib
import re
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from ._attention import IMPLEMENTATION, StockAttention, attention_forward
from ._decoder import Switch, decoder_forward
from ._families import FAMILIES, Family
from ._forwards import replace_forward, restore_forward, wrap_forward
from ._language_model import language_model_forward
from ._layers import layer_forward
from ._recurrence import recurrence_forward

Model = TypeVar("Model", bound=nn.Module)

OLDEST_RELEASE, NEWEST_RELEASE = (5, 17), (5, 27)


def enable(
    model: Model, *, group: dist.ProcessGroup | None = None, low_memory: bool = False, slice_tokens: int = 8192
) -> Model:
    """Switches a model to deltarelay's convolution, recurrence and attention, and returns it.

    Documents in a packed row then never see each other. Their boundaries come from `position_ids` or `cu_seq_lens_q`.
    The weights, the configuration and all other models stay as they are.

    Args:
        model: a Qwen3-Next, Qwen3.5, Kimi Linear or OLMo Hybrid model of transformers, or a module that holds one.
        group: split each call's tokens over this process group; see `shard_batch`. None splits nothing.
        low_memory: run the layers and the loss a slice of the tokens at a time, and the layers again in the backward.
            A call with labels then returns no logits.
        slice_tokens: the tokens of such a slice. The logits take half as many at a time.
    """
    decoders = _decoders("enable", model)
    transformers = importlib.import_module("transformers")
    _check_release(transformers.__version__)
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"enable: group must be a process group that holds this rank, or None, got {group!r}")
    if not isinstance(low_memory, bool):
        raise TypeError(f"enable: low_memory must be a bool, got {low_memory!r}")
    if not isinstance(slice_tokens, int) or slice_tokens < 1:
        raise ValueError(f"enable: slice_tokens must be a positive integer, got {slice_tokens!r}")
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
                replace_forward(layer, partial(recurrence_forward, layer, family))
            elif family.defines(family.attention, layer):
                _switch_attention(layer, family)
            elif low_memory and isinstance(layer, transformers.GradientCheckpointingLayer):
                wrap_forward(layer, layer_forward, layer)
        decoder._deltarelay_switch = Switch(group, low_memory, slice_tokens)
        wrap_forward(decoder, decoder_forward, decoder, decoder._deltarelay_switch)
        for owner in language_models(model) if low_memory else ():
            if decoder in owner.modules():
                wrap_forward(owner, language_model_forward, owner, decoder)
    return model


def disable(model: Model) -> Model:
    """Undoes `enable`, and returns the model."""
    _decoders("disable", model)
    owners = language_models(model)
    for module in model.modules():
        attributes = vars(module)
        attributes.pop("_deltarelay_switch", None)
        if "_deltarelay_stock" in attributes:
            module.config = attributes.pop("_deltarelay_stock").layer.config
        restore_forward(module, unless_replaced=module in owners)  # Liger and accelerate put theirs there.
    return model


def switch_of(op: str, model: nn.Module) -> Switch | None:
    """That of the model's first decoder."""
    switch: Switch | None = vars(_decoders(op, model)[0][0]).get("_deltarelay_switch")
    return switch


def language_models(model: nn.Module) -> list[Any]:
    """The modules that own a head. A wrapper that only passes the attribute through is none."""
    return [each for each in model.modules() if "lm_head" in each._modules]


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


def _switch_attention(layer: Any, family: Family) -> None:
    """The layer gets a configuration of its own, since other models may share the model's."""
    source = importlib.import_module(family.module)
    layer._deltarelay_stock = StockAttention(
        copy.copy(layer), source.ALL_ATTENTION_FUNCTIONS, source.eager_attention_forward
    )
    layer.config = copy.copy(layer.config)
    layer.config._attn_implementation = IMPLEMENTATION
