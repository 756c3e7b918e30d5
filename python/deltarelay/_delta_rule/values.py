"""Brings to the host what the library needs to judge the values of a call."""

from __future__ import annotations

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from .. import _native
from .._arguments import may_copy, on_host
from .._context import Context
from .._tracing import untraced
from .arguments import Options, Tensors


def refuse_bad_values(op: str, tensors: Tensors, options: Options, context: Context | None = None) -> None:
    """What `check_values` asks for."""
    untraced(_judge, op, tensors, options, context)


def _judge(op: str, tensors: Tensors, options: Options, context: Context | None) -> None:
    gates = tensors.g, tensors.beta
    if all(map(_is_readable, gates)):
        g, beta = map(_extremes, gates)
        on_cpu = Tensors(None, g, None, g, beta, cu_seqlens=on_host(tensors.cu_seqlens))
        _native.check_values(op, on_cpu, options, None if context is None else context._owner.native)


def _is_readable(x: object) -> bool:
    """The op itself names a bad type or shape. Shapes alone have nothing to judge."""
    if not isinstance(x, Tensor) or x.is_meta or isinstance(x, FakeTensor):
        return False
    return x.is_floating_point() and x.dim() >= 3 and x.numel() > 0 and may_copy(x, 2)


def _extremes(x: Tensor) -> Tensor:
    """Each token's least and greatest value, as [B, T, 2]."""
    return torch.stack(x.detach().flatten(2).aminmax(dim=2), 2).float().cpu()
