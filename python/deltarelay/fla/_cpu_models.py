"""The rest of what FLA's language models call, for CPU tensors, which its Triton kernels do not take."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._logprobs import target_logprobs
from ._norms import next_residual, with_residual

_PLAIN_LOSS = {
    "label_smoothing": 0,
    "logit_scale": 1,
    "lse_square_scale": 0,
    "logit_softcapping": None,
    "process_group": None,
    "return_z_loss": False,
    "use_l2warp": False,
}


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    total = with_residual("rms_norm", x, residual)
    y = torch.rms_norm(total.float(), x.shape[-1:], None if weight is None else weight.float(), eps)
    y = (y if bias is None else y + bias).to(x.dtype)
    return (y, next_residual(total, x, residual, residual_in_fp32)) if prenorm else y


def gated_mlp_forward(self: Any, x: Tensor, **kwargs: Any) -> Any:
    if self.hidden_act != "swish":
        raise ValueError(f"GatedMLP: hidden_act must be 'swish' on the CPU, got {self.hidden_act!r}")
    return self.down_proj(torch.nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


def cross_entropy_forward(self: Any, input: Tensor, target: Tensor) -> Tensor:
    for name, plain in _PLAIN_LOSS.items():
        if (given := getattr(self, name, plain)) != plain:
            raise ValueError(f"{type(self).__name__}: {name} must be {plain} on the CPU, got {given!r}")
    ignored = target == self.ignore_index
    losses = -target_logprobs(input, target.masked_fill(ignored, -1))
    if self.reduction == "none":
        return losses
    return losses.sum() / (~ignored).sum() if self.reduction == "mean" else losses.sum()


def linear_cross_entropy_forward(
    self: Any, x: Tensor, target: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    return cross_entropy_forward(self, torch.nn.functional.linear(x.flatten(0, -2), weight, bias), target.flatten())
