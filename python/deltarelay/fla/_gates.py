"""The log decay on its own, in PyTorch. With `use_gate_in_kernel` the recurrence computes it at no cost."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ._tensors import require_tensors


def fused_gdn_gate(
    g: Tensor, A_log: Tensor, dt_bias: Tensor | None = None, output_dtype: torch.dtype = torch.float32
) -> Tensor:
    """-exp(A_log) * softplus(g + dt_bias), for g of [..., H]."""
    op = "fused_gdn_gate"
    require_tensors(op, g=g, A_log=A_log)
    return _log_decay(op, g.unsqueeze(-1), A_log, dt_bias, None).squeeze(-1).to(output_dtype)


def fused_kda_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The same for g of [..., H, K], or with a bound, lower_bound * sigmoid(exp(A_log) * (g + dt_bias))."""
    op = "fused_kda_gate"
    require_tensors(op, g=g)
    return _log_decay(op, g, A_log, dt_bias, lower_bound).to(output_dtype)


def _log_decay(op: str, g: Tensor, a_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None) -> Tensor:
    if g.dim() < 2:
        raise ValueError(f"{op}: g must have a dimension for the heads, got too few dimensions")
    heads, channels = g.shape[-2:]
    x = g.float() if dt_bias is None else g + _parameter(op, "dt_bias", dt_bias, heads, channels)
    rate = 1.0 if a_log is None else _parameter(op, "A_log", a_log, heads, 1).exp()
    return softplus(x) * -rate if lower_bound is None else torch.sigmoid(x * rate) * lower_bound


def _parameter(op: str, name: str, tensor: Tensor, heads: int, channels: int) -> Tensor:
    require_tensors(op, **{name: tensor})
    if tensor.numel() != heads * channels:
        raise ValueError(f"{op}: {name} must have {heads * channels} elements, got shape {list(tensor.shape)}")
    return tensor.float().reshape(heads, channels)
