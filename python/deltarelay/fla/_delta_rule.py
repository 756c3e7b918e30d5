"""The signatures of FLA's recurrences. `deltarelay.chunk_gated_delta_rule` describes the arguments."""

from __future__ import annotations

from typing import Any

from torch import Tensor

import deltarelay

from ._documents import AnyContext, Boundaries, documents_of
from ._recurrence import Gate, Results, check_chunked, check_recurrent_gdn, check_safe_gate, kda_gate, recurrence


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
    op = "chunk_gated_delta_rule"
    documents = documents_of(op, cu_seqlens, cu_seqlens_cpu, cp_context)
    documents.guard(check_chunked, op, documents, return_intermediate_states, use_graph, max_num_seqs)
    gate = Gate(kwargs.get("A_log"), kwargs.get("dt_bias")) if kwargs.get("use_gate_in_kernel") else None
    return recurrence(
        op,
        deltarelay.chunk_gated_delta_rule,
        documents,
        (q, k, v, g),
        gate,
        kwargs,
        beta=beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
    )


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
    op = "chunk_kda"
    documents = documents_of(op, cu_seqlens, cu_seqlens_cpu, cp_context)
    documents.guard(check_chunked, op, documents, return_intermediate_states, use_graph, max_num_seqs)
    gate = kda_gate(g, kwargs.get("A_log"), kwargs.get("dt_bias"), lower_bound) if use_gate_in_kernel else None
    if safe_gate:
        documents.guard(check_safe_gate, op, gate)
    return recurrence(
        op,
        deltarelay.chunk_kda,
        documents,
        (q, k, v, g),
        gate,
        kwargs,
        beta=beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
    )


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
    op = "fused_recurrent_gated_delta_rule"
    documents = documents_of(op, cu_seqlens)
    decays = {name: value for name, value in (("gk", gk), ("gv", gv)) if value is not None}
    documents.guard(check_recurrent_gdn, op, documents, kwargs, decays)
    gate = Gate(A_log, dt_bias) if use_gate_in_kernel else None
    is_split = documents.cp_context is not None
    return recurrence(
        op,
        deltarelay.chunk_gated_delta_rule if is_split else deltarelay.fused_recurrent_gated_delta_rule,
        documents,
        (q, k, v, g),
        gate,
        kwargs,
        beta=beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        **decays,
    )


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
    op = "fused_recurrent_kda"
    documents = documents_of(op, cu_seqlens)
    gate = kda_gate(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else None
    return recurrence(
        op,
        deltarelay.fused_recurrent_kda if documents.cp_context is None else deltarelay.chunk_kda,
        documents,
        (q, k, v, g),
        gate,
        kwargs,
        beta=beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
    )
