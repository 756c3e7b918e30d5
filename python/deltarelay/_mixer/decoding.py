"""The mixer's decoding step."""

from __future__ import annotations

from torch import Tensor

from .. import _native
from .._autocast import autocast, is_autocasting
from .._norm import is_silu
from .._slots import Slots, call_in_place, register_in_place
from .arguments import STRUCTS, Options, Tensors

OP = "delta_mixer_step"


def delta_mixer_step(
    qkv: Tensor,
    g: Tensor,
    beta: Tensor,
    gate: Tensor,
    *,
    conv_weight: Tensor,
    norm_weight: Tensor,
    initial_state: Tensor,
    initial_conv_state: Tensor,
    state_indices: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    conv_bias: Tensor | None = None,
    key_heads: int | None = None,
    scale: float | None = None,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    eps: float = 1e-6,
    activation: str = "silu",
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    padding_slot: int | None = None,
    history_first: bool | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`delta_mixer` for a few tokens of each sequence, in place on two pools. A GPU takes a usual step in one launch.

    The other arguments are as for `delta_mixer` and the decoding ops.

    Args:
        initial_state, initial_conv_state: the pools of the recurrence and of the convolution.
        state_indices: [N], or [N, S] for draft tokens, into both pools. With [N, S] and `history_first`, the
            convolution rolls its window through the slot in column 0.

    Returns:
        The output [B, T, HV, V].
    """
    if is_autocasting():
        qkv, gate = autocast(qkv), autocast(gate)
    tensors = Tensors(
        qkv=qkv,
        g=g,
        beta=beta,
        gate=gate,
        conv_weight=conv_weight,
        conv_bias=conv_bias,
        norm_weight=norm_weight,
        A_log=A_log,
        dt_bias=dt_bias,
        initial_state=initial_state,
        initial_conv_state=initial_conv_state,
        cu_seqlens=cu_seqlens,
    )
    options = Options(
        key_heads=key_heads,
        recompute=False,
        scale=scale,
        allow_neg_eigval=allow_neg_eigval,
        lower_bound=lower_bound,
        eps=eps,
        silu=is_silu(OP, activation),
        state_v_first=state_v_first,
    )
    slots = Slots(
        state_indices=state_indices,
        has_initial_state=has_initial_state,
        num_accepted_tokens=num_accepted_tokens,
        padding_slot=padding_slot,
        history_first=history_first,
        out=out,
    )
    return call_in_place(OP, OP, _native.mixer_step, tensors, options, slots)


register_in_place(OP, STRUCTS, _native.mixer_step, like="gate")
