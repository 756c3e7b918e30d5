"""The size of what a compiled mixer saves. _delta_rule/saved_size.py says why it is asked for while tracing."""

from __future__ import annotations

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._python_dispatch import _disable_current_modes

from .. import _native
from .arguments import Options, Tensors


def saved_size(tensors: Tensors, options: Options) -> int:
    """0 where the tensors are bad, which the call itself then says."""
    qkv = tensors.qkv
    if qkv.dim() != 3 or tensors.gate.dim() != 4:
        return 0
    shapes = tuple(tuple(int(guard_scalar(size)) for size in x.shape[2:]) for x in tensors[:4])
    key_heads = None if options.key_heads is None else int(guard_scalar(options.key_heads))
    per_token, fixed = _bound(qkv.device, qkv.dtype, shapes, key_heads, options.recompute)
    size: int = per_token * qkv.shape[0] * qkv.shape[1] + fixed
    return size


@torch.compiler.assume_constant_result
def _bound(
    device: torch.device,
    dtype: torch.dtype,
    shapes: tuple[tuple[int, ...], ...],
    key_heads: int | None,
    recompute: bool,
) -> tuple[int, int]:
    with _disable_current_modes():
        qkv, g, beta, gate = (torch.empty((1, 0, *shape), dtype=dtype, device=device) for shape in shapes)
        tensors = Tensors(qkv=qkv, g=g, beta=beta, gate=gate, conv_weight=qkv[0])
        # A bounded gate needs no parameters.
        size = _native.mixer_saved_size(tensors, Options(key_heads=key_heads, recompute=recompute, lower_bound=0.0))
    return size.per_token, size.fixed
