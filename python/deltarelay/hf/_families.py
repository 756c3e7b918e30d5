"""What differs between the models: their classes, and the projections and weights around the mixer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._indexed import glm5, qwen4
from ._projections import project


class Projections(NamedTuple):
    """What a recurrent layer makes of its input. Nothing has been through its activation."""

    qkv: Tensor  # [B, T, channels]
    g: Tensor  # [B, T, HV], or for KDA [B, T, HV, K]
    beta: Tensor  # [B, T, HV]
    output_gate: Tensor  # [B, T, HV * V], in any shape


def _qwen3_5(layer: Any, x: Tensor) -> Projections:
    return Projections(*project(x, [layer.in_proj_qkv], [layer.in_proj_a], [layer.in_proj_b], [layer.in_proj_z]))


def _qwen3_next(layer: Any, x: Tensor) -> Projections:
    q, k, v, z, beta, g = layer.fix_query_key_value_ordering(*project(x, [layer.in_proj_qkvz], [layer.in_proj_ba]))
    return Projections(torch.cat([q.flatten(2), k.flatten(2), v.flatten(2)], -1), g, beta, z)


def _qkv(layer: Any) -> list[nn.Module]:
    return [layer.q_proj, layer.k_proj, layer.v_proj]


def _olmo_hybrid(layer: Any, x: Tensor) -> Projections:
    return Projections(*project(x, _qkv(layer), [layer.a_proj], [layer.b_proj], [layer.g_proj]))


def _kimi_linear(layer: Any, x: Tensor) -> Projections:
    qkv, f, beta, z = project(x, _qkv(layer), [layer.forget_gate.f_a_proj], [layer.b_proj], [layer.g_a_proj])
    g = layer.forget_gate.f_b_proj(f).unflatten(-1, (layer.num_heads, layer.head_dim))
    return Projections(qkv, g, beta, layer.g_b_proj(z))


def _bailing_hybrid(layer: Any, x: Tensor) -> Projections:
    qkv, g, beta, z = project(x, _qkv(layer), [layer.forget_gate.f_proj], [layer.b_proj], [layer.g_proj])
    return Projections(qkv, g.unflatten(-1, (layer.num_heads, layer.head_dim)), beta, z)


def _weights(layer: Any, gate: Any, norm: Any) -> dict[str, Any]:
    return {
        "conv_weight": layer.conv1d.weight.squeeze(1),
        "conv_bias": layer.conv1d.bias,
        "A_log": gate.A_log,
        "dt_bias": gate.dt_bias,
        "allow_neg_eigval": getattr(layer, "allow_neg_eigval", False),
        "norm_weight": norm.weight,
        "eps": norm.variance_epsilon,
        "activation": norm.activation,
    }


def _qwen_weights(layer: Any) -> dict[str, Any]:
    return _weights(layer, layer, layer.norm) | {"key_heads": layer.key_dim // layer.head_k_dim}


def _olmo_weights(layer: Any) -> dict[str, Any]:
    return _weights(layer, layer, layer.o_norm) | {"key_heads": layer.key_dim // layer.head_k_dim}


def _kimi_weights(layer: Any) -> dict[str, Any]:
    return _weights(layer, layer.forget_gate, layer.o_norm)


def _bailing_weights(layer: Any) -> dict[str, Any]:
    gate = layer.forget_gate
    return _kimi_weights(layer) | {"lower_bound": gate.lower_bound if gate.safe_gate else None}


def _glm_weights(layer: Any) -> dict[str, Any]:
    return _kimi_weights(layer) | {"lower_bound": layer.forget_gate.safe_gate_lower_bound}


class Recurrence(NamedTuple):
    """How a recurrent layer is built."""

    project: Callable[[Any, Tensor], Sequence[Tensor]]
    weights: Callable[[Any], Mapping[str, Any]]  # Keywords of `delta_mixer`.
    output: str
    parts: str = ""  # Its modules and parameters, in the releases that were tested.


class Indexed(NamedTuple):
    """How a layer of sparse attention is built."""

    forward: Callable[..., tuple[Any, ...]]
    parts: str  # As in `Recurrence`.


class Family(NamedTuple):
    """Classes go by their full names, so that no model's module is imported."""

    name: str
    decoder: str
    recurrence: str
    attention: str
    layer: Recurrence
    indexed: Indexed | None = None


def is_a(name: str, module: nn.Module) -> bool:
    """Subclasses count, since FSDP makes them."""
    cls: type = type(module)
    return name in _lineage(cls)


@cache
def _lineage(cls: type) -> frozenset[str]:
    """Every step asks this of every module."""
    return frozenset(map(_full_name, cls.__mro__))


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _of_transformers(folder: str, prefix: str, decoder: str, recurrence: str, layer: Recurrence) -> Family:
    prefix = f"transformers.models.{folder}.modeling_{folder}.{prefix}"
    return Family(folder, prefix + decoder, prefix + recurrence, f"{prefix}Attention", layer)


def _indexed(folder: str, prefix: str, recurrence: str, layer: Recurrence, indexed: Indexed) -> Family:
    return _of_transformers(folder, f"{prefix}Text", "Model", recurrence, layer)._replace(indexed=indexed)


_QWEN = "conv1d A_log dt_bias norm out_proj"
_QKV = "q_proj k_proj v_proj b_proj conv1d o_norm o_proj"
_KDA = f"{_QKV} forget_gate.A_log forget_gate.dt_bias"
_QWEN3_NEXT = Recurrence(_qwen3_next, _qwen_weights, "out_proj", f"{_QWEN} in_proj_qkvz in_proj_ba")
_QWEN3_5 = Recurrence(_qwen3_5, _qwen_weights, "out_proj", f"{_QWEN} in_proj_qkv in_proj_z in_proj_a in_proj_b")
_OLMO = Recurrence(_olmo_hybrid, _olmo_weights, "o_proj", f"{_QKV} a_proj g_proj A_log dt_bias")
_KIMI = Recurrence(
    _kimi_linear, _kimi_weights, "o_proj", f"{_KDA} forget_gate.f_a_proj forget_gate.f_b_proj g_a_proj g_b_proj"
)
_BAILING = Recurrence(_bailing_hybrid, _bailing_weights, "o_proj", f"{_KDA} forget_gate.f_proj g_proj")
_GLM = _KIMI._replace(weights=_glm_weights)
_QWEN4_ATTENTION = Indexed(
    qwen4, "q_proj k_proj v_proj o_proj q_norm k_norm indexer.index_qk_proj indexer.q_layernorm indexer.k_layernorm"
)
_GLM_ATTENTION = Indexed(
    glm5,
    "q_a_proj q_a_layernorm q_b_proj kv_a_proj_with_mqa kv_a_layernorm kv_b_proj o_proj indexer.wq_b indexer.wk"
    " indexer.k_norm indexer.weights_proj indexer.index_kpool_compress_ape indexer.index_kpool_compress_gate",
)

FAMILIES = [
    _of_transformers("qwen3_next", "Qwen3Next", "Model", "GatedDeltaNet", _QWEN3_NEXT),
    _of_transformers("qwen3_5", "Qwen3_5", "TextModel", "GatedDeltaNet", _QWEN3_5),
    _of_transformers("qwen3_5_moe", "Qwen3_5Moe", "TextModel", "GatedDeltaNet", _QWEN3_5),
    _of_transformers("kimi_linear", "KimiLinear", "Model", "DeltaAttention", _KIMI),
    _of_transformers("olmo_hybrid", "OlmoHybrid", "Model", "GatedDeltaNet", _OLMO),
    _of_transformers("bailing_hybrid", "BailingHybrid", "Model", "DeltaAttention", _BAILING),
    _of_transformers("lara_mini", "LaraMini", "Model", "GatedDeltaNet", _QWEN3_5),
    _indexed("qwen4", "Qwen4", "GatedDeltaNet", _QWEN3_5, _QWEN4_ATTENTION),
    _indexed("qwen4_moe", "Qwen4Moe", "GatedDeltaNet", _QWEN3_5, _QWEN4_ATTENTION),
    _indexed("qwen4_exp", "Qwen4Exp", "GatedDeltaNet", _QWEN3_5, _QWEN4_ATTENTION),
    _indexed("glm5_next", "Glm5Next", "LinearAttention", _GLM, _GLM_ATTENTION),
]


def family_of(module: nn.Module) -> Family | None:
    """Of a decoder. The latest to be registered wins."""
    return next((family for family in reversed(FAMILIES) if is_a(family.decoder, module)), None)


def register_family(
    *,
    decoder: type[nn.Module],
    recurrence: type[nn.Module],
    attention: type[nn.Module],
    project: Callable[[Any, Tensor], Sequence[Tensor]],
    weights: Callable[[Any], Mapping[str, Any]],
    output: str = "out_proj",
) -> None:
    """Teaches `enable` another hybrid model that follows transformers' conventions.

    Args:
        decoder: the class of the stack of layers. It must take a dictionary of masks, by layer type.
        recurrence: the class of the GDN or KDA layer.
        attention: the class of the softmax attention layer. It must call transformers' `AttentionInterface`.
        project: `project(layer, x)` gives the `qkv`, `g`, `beta` and `gate` of `delta_mixer`, token by token.
        weights: `weights(layer)` gives its keywords, from `conv_weight` to `activation`.
        output: the name of the recurrent layer's output projection.
    """
    for name, cls in {"decoder": decoder, "recurrence": recurrence, "attention": attention}.items():
        if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
            raise TypeError(f"register_family: {name} must be a subclass of torch.nn.Module, got {cls!r}")
    for name, function in {"project": project, "weights": weights}.items():
        if not callable(function):
            raise TypeError(f"register_family: {name} must be a function, got {function!r}")
    classes = _full_name(decoder), _full_name(recurrence), _full_name(attention)
    FAMILIES.append(Family(decoder.__name__, *classes, Recurrence(project, weights, output)))
