"""What differs between the models: their classes, and the projections around the convolution and the recurrence."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Projections(NamedTuple):
    """What a recurrent layer makes of its input. Nothing has been through its activation."""

    qkv: Tensor  # [B, T, channels]
    g: Tensor  # [B, T, HV], or for KDA [B, T, HV, K]
    beta: Tensor  # [B, T, HV]
    output_gate: Tensor  # [B, T, HV * V], in any shape


def _qwen3_5(layer: Any, x: Tensor) -> Projections:
    return Projections(layer.in_proj_qkv(x), layer.in_proj_a(x), layer.in_proj_b(x), layer.in_proj_z(x))


def _qwen3_next(layer: Any, x: Tensor) -> Projections:
    q, k, v, z, beta, g = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    return Projections(torch.cat([q.flatten(2), k.flatten(2), v.flatten(2)], -1), g, beta, z)


def _joined(layer: Any, x: Tensor) -> Tensor:
    return torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], -1)


def _olmo_hybrid(layer: Any, x: Tensor) -> Projections:
    return Projections(_joined(layer, x), layer.a_proj(x), layer.b_proj(x), layer.g_proj(x))


def _kimi_linear(layer: Any, x: Tensor) -> Projections:
    g = layer.forget_gate.f_b_proj(layer.forget_gate.f_a_proj(x)).unflatten(-1, (layer.num_heads, layer.head_dim))
    return Projections(_joined(layer, x), g, layer.b_proj(x), layer.g_b_proj(layer.g_a_proj(x)))


class Family(NamedTuple):
    """The strings name the model's folder in transformers, three of its classes, and two parts of a recurrent layer."""

    folder: str
    decoder: str
    recurrence: str
    attention: str
    project: Callable[[Any, Tensor], Projections]
    norm: str = "norm"
    output: str = "out_proj"
    kda: bool = False

    @property
    def module(self) -> str:
        return f"transformers.models.{self.folder}.modeling_{self.folder}"

    def defines(self, name: str, module: nn.Module) -> bool:
        """Subclasses count, since FSDP makes them."""
        return any(each.__name__ == name and each.__module__ == self.module for each in type(module).__mro__)


FAMILIES = (
    Family("qwen3_next", "Qwen3NextModel", "Qwen3NextGatedDeltaNet", "Qwen3NextAttention", _qwen3_next),
    Family("qwen3_5", "Qwen3_5TextModel", "Qwen3_5GatedDeltaNet", "Qwen3_5Attention", _qwen3_5),
    Family("qwen3_5_moe", "Qwen3_5MoeTextModel", "Qwen3_5MoeGatedDeltaNet", "Qwen3_5MoeAttention", _qwen3_5),
    Family(
        "kimi_linear",
        "KimiLinearModel",
        "KimiLinearDeltaAttention",
        "KimiLinearAttention",
        _kimi_linear,
        norm="o_norm",
        output="o_proj",
        kda=True,
    ),
    Family(
        "olmo_hybrid",
        "OlmoHybridModel",
        "OlmoHybridGatedDeltaNet",
        "OlmoHybridAttention",
        _olmo_hybrid,
        norm="o_norm",
        output="o_proj",
    ),
)
