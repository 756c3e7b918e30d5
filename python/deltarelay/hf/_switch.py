"""Switches one model's layers, and switches them back. Only attributes of its module objects change."""

from __future__ import annotations

import copy
import importlib
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ._attention import IMPLEMENTATION, StockAttention, attention_forward
from ._decoder import Switch, decoder_forward
from ._families import FAMILIES, Family, family_of, is_a
from ._forwards import is_outermost, replace_forward, restore_forward, wrap_forward
from ._images import vision_forward, vision_models
from ._indexed import indexed_forward
from ._language_model import language_model_forward
from ._latent import is_latent, left_compact
from ._layers import layer_forward
from ._ngrams import has_ngrams, ngram_forward, one_mask_forward
from ._recurrence import recurrence_forward
from ._releases import check_models, source_of
from ._split_call import split_forward

Model = TypeVar("Model", bound=nn.Module)


def enable(
    model: Model,
    *,
    group: dist.ProcessGroup | DeviceMesh | None = None,
    low_memory: bool = False,
    slice_tokens: int = 8192,
) -> Model:
    """Switches a model to deltarelay's convolution, recurrence and attention, and returns it.

    Documents in a packed row then never see each other. Their boundaries come from `position_ids` or `cu_seq_lens_q`.
    The weights, the configuration and all other models stay as they are.

    Args:
        model: a hybrid model of transformers, or a module that holds one. `register_family` adds to those known.
        group: split each call's tokens over this process group; see `shard_batch`. None splits nothing. A mesh gives
            its only dimension, or the one named "cp".
        low_memory: run the layers and the loss a slice of the tokens at a time, and the layers again in the backward.
            A call with labels then returns no logits.
        slice_tokens: the tokens of such a slice. The logits take half as many at a time.
    """
    decoders = _decoders("enable", model)
    transformers = importlib.import_module("transformers")
    if isinstance(group, DeviceMesh):
        group = _group_of(group)
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"enable: group must be a process group that holds this rank, or None, got {group!r}")
    if not isinstance(low_memory, bool):
        raise TypeError(f"enable: low_memory must be a bool, got {low_memory!r}")
    if not isinstance(slice_tokens, int) or slice_tokens < 1:
        raise ValueError(f"enable: slice_tokens must be a positive integer, got {slice_tokens!r}")
    check_models(transformers.__version__, decoders)

    disable(model)
    transformers.AttentionInterface.register(IMPLEMENTATION, attention_forward)
    for decoder, family in decoders:
        decoder._deltarelay_switch = Switch(group, low_memory, slice_tokens, family.indexed is not None)
        replaced = _switch_layers(decoder, family, low_memory, transformers.GradientCheckpointingLayer)
        wrap_forward(decoder, decoder_forward, decoder, decoder._deltarelay_switch, replaced)
    for owner in vision_models(model):
        wrap_forward(owner, vision_forward, owner)
    for owner, decoder in _heads(model):
        if low_memory:
            wrap_forward(owner, language_model_forward, owner, decoder)
        if group is not None:
            wrap_forward(owner, split_forward, owner, decoder)
    return model


def guard_split_calls(model: nn.Module) -> None:
    """Liger replaces the forward of a model with a head, with whatever `enable` had wrapped around it."""
    for owner, decoder in _heads(model):
        if not is_outermost(owner):
            wrap_forward(owner, split_forward, owner, decoder)


def disable(model: Model) -> Model:
    """Undoes `enable`, and returns the model."""
    _decoders("disable", model)
    owners = *language_models(model), *vision_models(model)
    for module in model.modules():
        attributes = vars(module)
        attributes.pop("_deltarelay_switch", None)
        if "_deltarelay_stock" in attributes:
            module.config = attributes.pop("_deltarelay_stock").layer.config
            attributes.pop("expand_kv", None)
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
    found = [(each, family) for each in model.modules() if (family := family_of(each))]
    if not found:
        raise ValueError(
            f"{op}: model must be one of transformers' {', '.join(family.name for family in FAMILIES)},"
            f" got {type(model).__module__}.{type(model).__name__}"
        )
    return found


def _heads(model: nn.Module) -> list[tuple[Any, Any]]:
    """Each language model, with its decoder."""
    return [(owner, each) for owner in language_models(model) for each in owner.modules() if family_of(each)]


def _group_of(mesh: DeviceMesh) -> dist.ProcessGroup:
    if mesh.ndim > 1 and "cp" not in (mesh.mesh_dim_names or ()):
        raise ValueError(f"enable: a mesh must have one dimension, or one named 'cp', got {mesh}")
    return mesh.get_group("cp" if mesh.ndim > 1 else 0)


def _switch_layers(decoder: Any, family: Family, low_memory: bool, layer_class: Any) -> tuple[nn.Module, ...]:
    """Returns the modules whose forwards the package `kernels` may take back."""
    replaced = []
    for module in decoder.modules():
        if is_a(family.recurrence, module):
            replace_forward(module, partial(recurrence_forward, module, family.layer))
            replaced.append(module)
        elif is_a(family.attention, module) and family.indexed is not None:
            wrap_forward(module, indexed_forward, module, family.indexed.forward)
        elif is_a(family.attention, module):
            _switch_attention(module)
        elif isinstance(module, layer_class):
            if has_ngrams(decoder):
                wrap_forward(module, one_mask_forward)
            if has_ngrams(decoder) and module.ple is not None:
                wrap_forward(module.ple, ngram_forward, module.ple)
                replaced.append(module.ple)
            if low_memory:
                wrap_forward(module, layer_forward, module)
    return tuple(replaced)


def _switch_attention(layer: Any) -> None:
    """The layer gets a configuration of its own, since other models may share the model's."""
    source = source_of(layer)
    layer._deltarelay_stock = StockAttention(
        copy.copy(layer), source.ALL_ATTENTION_FUNCTIONS, source.eager_attention_forward
    )
    if is_latent(layer):
        layer.expand_kv = left_compact
    layer.config = copy.copy(layer.config)
    layer.config._attn_implementation = IMPLEMENTATION
