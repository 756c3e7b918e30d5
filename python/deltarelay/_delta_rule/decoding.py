"""The two recurrences one token at a time, with the signatures of flash-linear-attention."""

from __future__ import annotations

from torch import Tensor

from .._arguments import may_copy
from .._slots import Slots
from .arguments import Options, Tensors
from .serving import decode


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
    cu_seqlens: Tensor | None = None,
    *,
    lower_bound: float | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    check_values: bool = False,
    padding_slot: int | None = None,
    draft_states: Tensor | None = None,
    draft_indices: Tensor | None = None,
    draft_parents: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_delta_rule` for a few tokens of each sequence. The arguments that they share mean the same.

    Without `state_indices`, a call that needs gradients takes the chunked kernels, in their batch-invariant mode.

    Args:
        g: None for no decay.
        gk: [B, T, HV, K], a further log decay for each key channel. It excludes `use_gate_in_kernel`.
        gv: only keeps its place in the order, and must be None.
        beta: None for 1.
        state_indices: makes `initial_state` a pool [slots, HV, K, V], which is overwritten and is the final state.
            [N] names each sequence's slot, or -1 for padding. [N, S] names a slot for the state after each of up to S
            draft tokens.
        has_initial_state: bool [N]; False starts a sequence from zero, whatever its slot holds.
        num_accepted_tokens: [N], from 1 to S: start from the state after so many of the last call's draft tokens.
        padding_slot: one more index that means what -1 does.
        draft_states: [rows, S, HV, K, V], which takes the state after each token. The pool is then only read.
        draft_indices: [N], each sequence's row of `draft_states`, or -1. By default sequence n has row n.
        draft_parents: [N, S], for a tree of draft tokens: the earlier token that each follows. Column 0 is not read.
        out: with `state_indices`, takes the output.
    """
    op = "fused_recurrent_gated_delta_rule"
    if gv is not None:
        raise ValueError(f"{op}: gv must be None, since values have no decay, got {type(gv).__name__}")
    if use_gate_in_kernel and (g is None or gk is not None):
        raise ValueError(f"{op}: use_gate_in_kernel must come with g and without gk, got it otherwise")
    if use_beta_sigmoid_in_kernel and beta is None:
        raise ValueError(f"{op}: beta must be a tensor with use_beta_sigmoid_in_kernel, got none")
    if g is None or beta is None or gk is not None:
        g, beta = _with_defaults(op, k, v, g, gk, beta)
    tensors = Tensors(q, k, v, g, beta, initial_state, A_log, dt_bias, cu_seqlens)
    options = Options(
        kda=gk is not None,
        scale=scale,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        use_gate_in_kernel=use_gate_in_kernel,
        lower_bound=lower_bound,
        batch_invariant=True,
    )
    slots = Slots(
        state_indices=state_indices,
        has_initial_state=has_initial_state,
        num_accepted_tokens=num_accepted_tokens,
        padding_slot=padding_slot,
        draft_states=draft_states,
        draft_indices=draft_indices,
        draft_parents=draft_parents,
        out=out,
    )
    return decode(op, tensors, options, slots, output_final_state, check_values)


def _with_defaults(
    op: str, k: Tensor, v: Tensor, g: Tensor | None, gk: Tensor | None, beta: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The library sees only the sum of `g` and `gk`, so their own shapes are checked here."""
    for name, tensor in {"k": k, "v": v, "g": g, "gk": gk}.items():
        if not isinstance(tensor, Tensor) and (tensor is not None or name in ("k", "v")):
            raise TypeError(f"{op}: {name} must be a tensor, got {type(tensor).__name__}")
    for name, gate, symbols, shape in (
        ("g", g, "[B, T, HV]", v.shape[:3]),
        ("gk", gk, "[B, T, HV, K]", v.shape[:3] + k.shape[3:]),
    ):
        if gate is not None and gate.shape != shape:
            raise ValueError(f"{op}: {name} must have shape {symbols} = {list(shape)}, got {list(gate.shape)}")
    if gk is None:
        decay = v.new_zeros(()).expand(v.shape[:3]) if g is None else g
    elif g is None or not may_copy(gk, 2):
        decay = gk
    else:
        decay = gk.float() + g.unsqueeze(-1) if may_copy(g) else g
    return decay, v.new_ones(()).expand(v.shape[:3]) if beta is None else beta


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
    cu_seqlens: Tensor | None = None,
    *,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    check_values: bool = False,
    padding_slot: int | None = None,
    draft_states: Tensor | None = None,
    draft_indices: Tensor | None = None,
    draft_parents: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_kda` for a few tokens of each sequence. See `fused_recurrent_gated_delta_rule`."""
    tensors = Tensors(q, k, v, g, beta, initial_state, A_log, dt_bias, cu_seqlens)
    options = Options(
        kda=True,
        scale=scale,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        use_gate_in_kernel=use_gate_in_kernel,
        lower_bound=lower_bound,
        batch_invariant=True,
    )
    slots = Slots(
        state_indices=state_indices,
        has_initial_state=has_initial_state,
        num_accepted_tokens=num_accepted_tokens,
        padding_slot=padding_slot,
        draft_states=draft_states,
        draft_indices=draft_indices,
        draft_parents=draft_parents,
        out=out,
    )
    return decode("fused_recurrent_kda", tensors, options, slots, output_final_state, check_values)
