"""The signatures of FLA's short convolution. `deltarelay.causal_conv1d` describes the arguments."""

from __future__ import annotations

from typing import Any

from torch import Tensor

import deltarelay

from ._documents import AnyContext, Boundaries, Documents, documents_of
from ._tensors import require_tensors, without_autocast


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Boundaries | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: AnyContext | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The channels may span several dimensions, and the final state has the type of x."""
    op = "causal_conv1d"
    documents = documents_of(op, cu_seqlens, cu_seqlens_cpu, cp_context)
    documents.guard(_check, op, documents, initial_state, output_final_state, kwargs.get("seq_idx"))
    tensors = documents.guard(_tensors, op, x, weight, residual)
    with without_autocast(x):
        y, state = deltarelay.causal_conv1d(
            **tensors,
            bias=bias,
            initial_state=initial_state,
            output_final_state=bool(output_final_state),
            activation=activation,
            **documents.keywords(),
        )
    return _shaped(y, x), None if state is None else state.to(x.dtype)


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """One token of each of N sequences, as [N, D], [N, 1, D] or [1, N, D], in place on `cache`."""
    tensors = _tensors("causal_conv1d_update", x, weight, residual)
    with without_autocast(x):
        y, _ = deltarelay.causal_conv1d_update(**tensors, cache=cache, bias=bias, activation=activation)
    return _shaped(y, x), cache


def _check(op: str, documents: Documents, initial_state: object, output_final_state: object, seq_idx: object) -> None:
    documents.check_states(op, initial_state, output_final_state)
    if seq_idx is not None and documents.cu_seqlens is None and documents.cp_context is None:
        raise ValueError(f"{op}: seq_idx must come with cu_seqlens, which is read in its place, got it alone")


def _tensors(op: str, x: Tensor, weight: Tensor | None, residual: Tensor | None) -> dict[str, Any]:
    require_tensors(op, x=x, weight=weight)
    if isinstance(residual, Tensor):
        residual = _with_flat_channels(residual).to(x.dtype)
    return {"x": _with_flat_channels(x), "weight": weight, "residual": residual}


def _with_flat_channels(x: Tensor) -> Tensor:
    return x.flatten(2) if x.dim() > 3 else x


def _shaped(y: Tensor, x: Tensor) -> Tensor:
    return y.view(x.shape) if x.dim() > 3 else y
