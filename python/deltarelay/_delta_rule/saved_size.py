"""The size of what a compiled forward saves, as a linear function of its tokens and documents.

Each back end has a format of its own. A size that the compiler could not express would break the graph, unless
`fullgraph` is set, and keep the call out of its CUDA graphs. So the rates are measured while tracing, and rounded up.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._python_dispatch import _disable_current_modes

from .. import _native
from .arguments import Options, Tensors

_MANY = 2**14  # A multiple of every chunk and segment.
_FEW = 256  # Tokens whose share covers the rounding of a last chunk, and alignment.
_ALIGNMENT_BYTES = 4096


def saved_size(tensors: Tensors, options: Options) -> int | None:
    """None where the tensors are bad, which the call itself then says."""
    k, v, cu_seqlens = tensors.k, tensors.v, tensors.cu_seqlens
    if v is None or k.dim() != 4 or v.dim() != 4:
        return None
    per_token, per_document, fixed = _rates(
        k.device,
        (k.dtype, tensors.g.dtype, tensors.beta.dtype),
        tuple(int(guard_scalar(size)) for size in (*k.shape[2:], *v.shape[2:])),
        # Numbers may be symbols, and have no bearing.
        (options.kda, None, *options[2:7], None if options.lower_bound is None else -1.0, *options[8:]),
        cu_seqlens is not None,
    )
    documents = k.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    size: int = per_token * k.shape[0] * k.shape[1] + per_document * documents + fixed
    return size


@torch.compiler.assume_constant_result
def _rates(
    device: torch.device, dtypes: tuple[torch.dtype, ...], sizes: tuple[int, ...], flags: tuple[Any, ...], packed: bool
) -> tuple[int, int, int]:
    """Bytes for each token, for each document, and besides."""
    key_heads, key_dim, value_heads, value_dim = sizes
    options = Options(*flags)

    def exact(documents: int, length: int) -> int:
        rows = (1, documents * length) if packed else (documents, length)
        token, gate, strength = (torch.empty((), dtype=dtype, device=device) for dtype in dtypes)
        k, heads = token.expand(*rows, key_heads, key_dim), (*rows, value_heads)
        tensors = Tensors(
            k,
            k,
            token.expand(*heads, value_dim),
            gate.expand((*heads, key_dim) if options.kda else heads),
            strength.expand(heads),
            A_log=gate.expand(value_heads) if options.use_gate_in_kernel else None,
            cu_seqlens=torch.arange(documents + 1, device="cpu") * length if packed else None,
        )
        return _native.saved_bytes(tensors, options)

    with _disable_current_modes():
        per_token = -((exact(1, _MANY) - exact(1, 2 * _MANY)) // _MANY)
        per_document = max(0, exact(_MANY, 1) // _MANY + 1 - per_token)
        return per_token, per_document, _FEW * per_token + _ALIGNMENT_BYTES
