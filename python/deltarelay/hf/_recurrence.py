"""The forward of a recurrent layer: its projections, the convolution, GDN or KDA, and its gated norm."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor, nn

from .._delta_rule.decoding import fused_recurrent_gated_delta_rule, fused_recurrent_kda
from .._delta_rule.training import chunk_gated_delta_rule, chunk_kda
from .._mixer.training import delta_mixer
from .._norm import gated_rms_norm
from ._cache import LayerCache, cache_among
from ._documents import Documents
from ._families import Recurrence
from ._slices import Slice


def recurrence_forward(
    layer: Any,
    kind: Recurrence,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Documents | Slice | Tensor | None = None,
    **others: Any,
) -> Tensor:
    forward = _forward
    # accelerate loads an offloaded part's weights only when that part is called.
    if hasattr(getattr(layer, kind.output), "_hf_hook"):
        from transformers.integrations.accelerate import force_accelerate_hooks

        never_called = [name for name, part in layer.named_children() if not isinstance(part, nn.Linear)]
        forward = force_accelerate_hooks(never_called)(_forward)
    return forward(layer, kind, hidden_states, cache_among(others) if cache is None else cache, attention_mask)


def _forward(layer: Any, kind: Recurrence, x: Tensor, cache: Any, mask: Documents | Slice | Tensor | None) -> Tensor:
    shape, mix = x.shape, partial(_mix, layer, kind)
    if isinstance(mask, Slice):
        output = mask.recur(partial(kind.project, layer, x), mix)
    elif isinstance(mask, Documents) and mask.packed:
        projections = kind.project(layer, x.flatten(0, 1).unsqueeze(0))
        output = mix(*projections, cu_seqlens=mask.boundaries_on(x.device), cp_context=mask.context)[0]
    else:
        padding_mask = mask.padding_mask if isinstance(mask, Documents) else mask
        if padding_mask is not None:  # Zeros leave a zero state as it is.
            x = x * padding_mask.to(x).unsqueeze(-1)
        projections = kind.project(layer, x)
        if cache is None:
            output = mix(*projections)[0]
        else:
            output = _mix_on_cache(LayerCache(cache, layer.layer_idx, shape[1]), *projections, **kind.weights(layer))
    result: Tensor = getattr(layer, kind.output)(output.reshape(*shape[:2], -1))
    return result


def _mix(
    layer: Any, kind: Recurrence, qkv: Tensor, g: Tensor, beta: Tensor, gate: Tensor, **options: Any
) -> tuple[Tensor, Any, Any]:
    return delta_mixer(qkv, g, beta, gate.reshape(*beta.shape, -1), **kind.weights(layer), **options)


def _mix_on_cache(
    states: LayerCache,
    qkv: Tensor,
    g: Tensor,
    beta: Tensor,
    gate: Tensor,
    *,
    conv_weight: Tensor,
    norm_weight: Tensor,
    conv_bias: Tensor | None = None,
    key_heads: int | None = None,
    eps: float = 1e-6,
    activation: str = "silu",
    **options: Any,
) -> Tensor:
    """The arguments after the first are those of `delta_mixer`."""
    is_kda, gate = g.dim() == 4, gate.reshape(*beta.shape, -1)
    options |= {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "use_gate_in_kernel": True}
    chunked = partial(chunk_kda if is_kda else chunk_gated_delta_rule, **options)
    stepped = partial(fused_recurrent_kda if is_kda else fused_recurrent_gated_delta_rule, **options)
    qk, v = states.convolve(qkv, conv_weight, conv_bias).tensor_split([-gate.shape[2] * gate.shape[3]], -1)
    q, k = qk.unflatten(-1, (2, key_heads or beta.shape[2], -1)).unbind(2)
    output = states.recur(chunked, stepped, {"q": q, "k": k, "v": v.reshape(gate.shape), "g": g, "beta": beta})
    return gated_rms_norm(output, gate, norm_weight, eps, activation)
