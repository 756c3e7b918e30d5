"""The signatures of FLA's recurrences. `deltarelay.chunk_gated_delta_rule` describes the arguments."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

import deltarelay

from ._documents import AnyContext, Boundaries, documents_of
from ._recurrence import Results, recurrence


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Boundaries | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: AnyContext | None = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Results:
    """Gated DeltaNet. Further keywords are `use_gate_in_kernel`, `A_log` and `dt_bias`."""
    call, op = {**locals(), **kwargs}, "chunk_gated_delta_rule"
    documents = documents_of(op, cu_seqlens, cu_seqlens_cpu, cp_context)
    return recurrence(op, deltarelay.chunk_gated_delta_rule, documents, call)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Boundaries | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: AnyContext | None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Results:
    """Kimi Delta Attention. Further keywords are `A_log`, for which None means 0, and `dt_bias`."""
    call, op = {**locals(), **kwargs}, "chunk_kda"
    return recurrence(op, deltarelay.chunk_kda, documents_of(op, cu_seqlens, cu_seqlens_cpu, cp_context), call)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Boundaries | None = None,
    **kwargs: Any,
) -> Results:
    """Gated DeltaNet, a token at a time. Under a context it takes the chunked kernels."""
    call, op = {**locals(), **kwargs}, "fused_recurrent_gated_delta_rule"
    documents = documents_of(op, cu_seqlens)
    unknown = [name for name in kwargs if name != "transpose_state_layout"]
    if documents.cp_context is None:
        _refuse(op, unknown)
        return recurrence(op, partial(deltarelay.fused_recurrent_gated_delta_rule, gk=gk, gv=gv), documents, call)
    documents.guard(_refuse, op, unknown + [name for name in ("gk", "gv") if call[name] is not None])
    return recurrence(op, deltarelay.chunk_gated_delta_rule, documents, call)


def _refuse(op: str, names: list[str]) -> None:
    if names:
        raise TypeError(f"{op}: keywords must be those of its signature, less gk and gv under a context, got {names}")


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Boundaries | None = None,
    **kwargs: Any,
) -> Results:
    """Kimi Delta Attention, a token at a time. Under a context it takes the chunked kernels."""
    call, op = {**locals(), **kwargs}, "fused_recurrent_kda"
    documents = documents_of(op, cu_seqlens)
    function = deltarelay.fused_recurrent_kda if documents.cp_context is None else deltarelay.chunk_kda
    return recurrence(op, function, documents, call)
