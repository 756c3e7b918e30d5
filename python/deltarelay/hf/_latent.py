"""Latent attention's keys and values stay compact until the call knows whether they travel."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ._forwards import is_linear


def is_latent(layer: nn.Module) -> bool:
    return hasattr(type(layer), "expand_kv") and hasattr(layer, "kv_b_proj")


def left_compact(latent: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
    """Takes the place of a layer's `expand_kv`."""
    return latent, shared


def expanded(layer: Any, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and values of every head, from what a switched layer passes to attention."""
    return type(layer).expand_kv(layer, key, value) if "expand_kv" in vars(layer) else (key, value)


def expansion_weight(layer: Any) -> Tensor | None:
    """None unless the layer is latent, and the weight is all that its expansion does. With an adapter it is not."""
    if "expand_kv" not in vars(layer):
        return None
    module = layer.kv_b_proj
    is_product = is_linear(module.forward) and module.bias is None
    return module.weight if is_product and not (module._forward_hooks or module._forward_pre_hooks) else None
