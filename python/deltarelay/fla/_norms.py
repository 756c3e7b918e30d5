"""FLA's norms over the last dimension."""

from __future__ import annotations

import torch
from torch import Tensor

from .._norm import gated_rms_norm
from ._tensors import require_tensors, without_autocast


def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    """x / sqrt(sum(x^2) + eps), in PyTorch. With `use_qk_l2norm_in_kernel` the recurrence computes it at no cost."""
    require_tensors("l2norm", x=x)
    size = x.shape[-1]
    weight = x.new_full([size], size**-0.5, dtype=torch.float32)
    return torch.rms_norm(x.float(), [size], weight, eps / size).to(output_dtype or x.dtype)


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Tensor | tuple[Tensor, Tensor]:
    """(rms_norm(x + residual) * weight + bias) * activation(g), in the type of x. `prenorm` also returns the sum."""
    op = "rms_norm_gated"
    require_tensors(op, x=x, g=g)
    if g.shape[-1:] != x.shape[-1:] or g.numel() != x.numel():
        raise ValueError(f"{op}: g must have the rows of x, which has shape {list(x.shape)}, got {list(g.shape)}")
    total, gate = with_residual(op, x, residual), g if g.shape == x.shape else g.reshape(x.shape)
    if gate.dtype != total.dtype or bias is not None:
        total, gate = total.float(), gate.float()
    with without_autocast(x):
        y = gated_rms_norm(total, gate, x.new_ones(x.shape[-1:]) if weight is None else weight, eps, activation)
    if bias is not None:
        if bias.shape != x.shape[-1:]:
            raise ValueError(f"{op}: bias must have shape [D] = {list(x.shape[-1:])}, got {list(bias.shape)}")
        y = y + bias * (gate.sigmoid() if activation == "sigmoid" else torch.nn.functional.silu(gate))
    return (y.to(x.dtype), next_residual(total, x, residual, residual_in_fp32)) if prenorm else y.to(x.dtype)


def with_residual(op: str, x: Tensor, residual: Tensor | None) -> Tensor:
    if residual is None:
        return x
    if residual.shape != x.shape:
        raise ValueError(f"{op}: residual must have the shape of x, {list(x.shape)}, got {list(residual.shape)}")
    return x.float() + residual


def next_residual(total: Tensor, x: Tensor, residual: Tensor | None, residual_in_fp32: bool) -> Tensor:
    if residual is not None:
        return total.to(residual.dtype)
    return total.float() if residual_in_fp32 else x
