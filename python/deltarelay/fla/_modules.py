"""The two modules of FLA's recurrent layers. Their parameters are FLA's, so its checkpoints load."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .._tracing import untraced
from ._convolution import causal_conv1d, causal_conv1d_update
from ._documents import Boundaries, Documents, documents_of
from ._norms import rms_norm_gated
from ._tensors import require_tensors, values_of

_CONVOLUTION = "ShortConvolution"


class ShortConvolution(nn.Conv1d):
    """`causal_conv1d` with a weight of [D, 1, W]. `backend` has no effect."""

    def __init__(
        self,
        hidden_size: int,
        kernel_size: int,
        bias: bool = False,
        activation: str | None = "silu",
        backend: str | None = "triton",
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        if activation not in (None, "silu", "swish"):
            raise ValueError(f"{_CONVOLUTION}: activation must be None, 'silu' or 'swish', got {activation!r}")
        size, width = hidden_size, kernel_size
        super().__init__(size, size, width, padding=width - 1, groups=size, bias=bias, device=device, dtype=dtype)
        self.hidden_size, self.activation, self.backend = hidden_size, activation, backend

    @property
    def state_size(self) -> int:
        return self.hidden_size * self.kernel_size[0]

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Boundaries | None = None,
        chunk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """`mask`, of [B, T], multiplies x in place. Without autograd, one token of each sequence takes `step`."""
        documents = documents_of(_CONVOLUTION, cu_seqlens, kwargs.get("cu_seqlens_cpu"), kwargs.get("cp_context"))
        documents.guard(_check, documents, x, mask)
        if mask is not None:
            x = x.mul_(mask.unsqueeze(-1))
        if not torch.is_grad_enabled() and _has_single_tokens(documents, x):
            return self.step(x, residual, cache, output_final_state, documents.cu_seqlens)
        return causal_conv1d(
            x,
            self.weight.squeeze(1),
            self.bias,
            residual,
            cache,
            output_final_state,
            self.activation,
            cu_seqlens=cu_seqlens,
            **kwargs,
        )

    def step(
        self,
        x: Tensor,
        residual: Tensor | None,
        cache: Tensor | None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """One token of each sequence, in place on `cache`."""
        weight = self.weight.squeeze(1)
        if cache is None:
            cache = x.new_zeros(len(x) if cu_seqlens is None else len(cu_seqlens) - 1, *weight.shape)
        y, _ = causal_conv1d_update(x, cache, residual, weight, self.bias, self.activation)
        return y, cache if output_final_state else None


def _check(documents: Documents, x: Tensor, mask: Tensor | None) -> None:
    require_tensors(_CONVOLUTION, x=x)
    if mask is not None and documents.cu_seqlens is not None:
        raise ValueError(f"{_CONVOLUTION}: mask must be None with cu_seqlens, got both")


def _has_single_tokens(documents: Documents, x: Tensor) -> bool:
    if documents.cp_context is not None or x.dim() < 3:
        return False
    boundaries = documents.cu_seqlens if documents.cu_seqlens_cpu is None else documents.cu_seqlens_cpu
    if boundaries is None:
        return x.shape[1] == 1
    if not isinstance(boundaries, Tensor) or x.shape[:2] != (1, len(boundaries) - 1):
        return False
    return untraced(values_of, boundaries) == tuple(range(len(boundaries)))


class FusedRMSNormGated(nn.Module):
    """`rms_norm_gated` with a weight that starts at 1, and no bias."""

    weight: nn.Parameter | None
    bias: None

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if activation not in ("silu", "swish", "sigmoid"):
            raise ValueError(f"FusedRMSNormGated: activation must be 'silu', 'swish' or 'sigmoid', got {activation!r}")
        super().__init__()
        self.hidden_size, self.elementwise_affine = hidden_size, elementwise_affine
        self.eps, self.activation = eps, activation
        weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype)) if elementwise_affine else None
        self.register_parameter("weight", weight)
        self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}, activation={self.activation}"

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        return rms_norm_gated(x, g, self.weight, None, self.activation, residual, prenorm, residual_in_fp32, self.eps)
