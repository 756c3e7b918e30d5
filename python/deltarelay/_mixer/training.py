"""The mixer's signature."""

from __future__ import annotations

from torch import Tensor

from .._arguments import widened
from .._autocast import autocast, is_autocasting
from .._context import Context, call_under
from .._norm import is_silu
from . import operators  # noqa: F401 (it defines them)
from .arguments import OP, Options, Results, Tensors
from .autograd import mixer


def delta_mixer(
    qkv: Tensor,
    g: Tensor,
    beta: Tensor,
    gate: Tensor,
    *,
    conv_weight: Tensor,
    norm_weight: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    conv_bias: Tensor | None = None,
    key_heads: int | None = None,
    scale: float | None = None,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    eps: float = 1e-6,
    activation: str = "silu",
    initial_state: Tensor | None = None,
    initial_conv_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_context: Context | None = None,
    allow_fade: bool = True,
    recompute: bool = True,
) -> Results:
    """A recurrent layer between its projections: `causal_conv1d` with SiLU, GDN or KDA, and `gated_rms_norm`.

    The norms of q and k, the sigmoid of beta and the gate of g are applied inside. The other arguments are as for
    those three ops.

    Args:
        qkv: [B, T, 2 H K + HV V], the channels of q, then of k, then of v.
        g: [B, T, HV] for GDN, or [B, T, HV, K] for KDA.
        beta: [B, T, HV].
        gate: [B, T, HV, V], the norm's gate, of the type of qkv. It must be finite in padding too.
        key_heads: H; by default HV.
        activation: of the norm's gate.
        initial_state, initial_conv_state: [N, HV, K, V] and [N, 2 H K + HV V, W].
        recompute: keep only the convolution's output, and repeat the recurrence's forward in the backward.

    Returns:
        The output [B, T, HV, V], the final state and the convolution's. Those two are None without
        `output_final_state`.
    """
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
        recompute=recompute,
        scale=scale,
        allow_neg_eigval=allow_neg_eigval,
        lower_bound=lower_bound,
        allow_fade=allow_fade,
        eps=eps,
    )
    return call_under(OP, cp_context, _call, tensors, options, activation, output_final_state)


def _call(context: Context | None, tensors: Tensors, options: Options, activation: str, with_states: bool) -> Results:
    options = options._replace(silu=is_silu(OP, activation))
    if is_autocasting():
        tensors = tensors._replace(qkv=autocast(tensors.qkv), gate=autocast(tensors.gate))
    if tensors.initial_state is not None or tensors.initial_conv_state is not None:
        tensors = tensors._replace(
            initial_state=widened(tensors.initial_state), initial_conv_state=widened(tensors.initial_conv_state)
        )
    return mixer(tensors, options, context, with_states)
