"""What the adapter does with tensors before an op sees them."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_READ = WeakIdKeyDictionary()


def require_tensors(op: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, got {type(value).__name__}")


def flat(parameter: Any) -> Any:
    """FLA reads `A_log` and `dt_bias` as memory, whatever their shape."""
    return parameter.flatten() if isinstance(parameter, Tensor) else parameter


def without_autocast(x: Any) -> AbstractContextManager[Any]:
    """Under autocast FLA's ops keep the types of their inputs, and ours would not."""
    device = "cuda" if isinstance(x, Tensor) and x.is_cuda else "cpu"
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def values_of(cu_seqlens: Tensor) -> tuple[int, ...]:
    """Every layer asks, so the host waits for a tensor once, and again when it has changed."""
    if cu_seqlens.is_cpu or cu_seqlens.is_inference():  # Neither need count its changes.
        return tuple(cu_seqlens.flatten().tolist())
    version, values = _READ.get(cu_seqlens, (None, ()))
    if version != cu_seqlens._version:
        _, values = _READ[cu_seqlens] = cu_seqlens._version, tuple(cu_seqlens.flatten().tolist())
    return tuple(values)
