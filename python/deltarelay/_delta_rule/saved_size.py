"""The size of what a compiled forward saves, as a linear function of its tokens.

Each back end has a format of its own. A size that the compiler could not express would break the graph, unless
`fullgraph` is set, and keep the call out of its CUDA graphs. So the library is asked for a bound while tracing.
"""

from __future__ import annotations

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._python_dispatch import _disable_current_modes

from .. import _native
from .arguments import Options, Tensors


def saved_size(tensors: Tensors, options: Options) -> int:
    """0 where the tensors are bad, which the call itself then says."""
    k, v = tensors.k, tensors.v
    if v is None or k.dim() != 4 or v.dim() != 4:
        return 0
    sizes = tuple(int(guard_scalar(size)) for size in (*k.shape[2:], *v.shape[2:]))
    per_token, fixed = _bound(options.kda, k.device, k.dtype, sizes)
    size: int = per_token * k.shape[0] * k.shape[1] + fixed
    return size


@torch.compiler.assume_constant_result
def _bound(kda: bool, device: torch.device, dtype: torch.dtype, sizes: tuple[int, ...]) -> tuple[int, int]:
    """A tracer's tensors have no memory, so a call without tokens stands for them."""
    key_heads, key_dim, value_heads, value_dim = sizes
    with _disable_current_modes():
        k, v, decays, scalars = (
            torch.empty((1, 0, *shape), dtype=dtype, device=device)
            for shape in ((key_heads, key_dim), (value_heads, value_dim), (value_heads, key_dim), (value_heads,))
        )
        size = _native.saved_size(Tensors(q=k, k=k, v=v, g=decays if kda else scalars, beta=scalars), Options(kda=kda))
    return size.per_token, size.fixed
