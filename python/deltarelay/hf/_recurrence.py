"""The forward of a recurrent layer: its projections, the convolution, GDN or KDA, and its gated norm."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from .._delta_rule.decoding import fused_recurrent_gated_delta_rule, fused_recurrent_kda
from .._delta_rule.training import chunk_gated_delta_rule, chunk_kda
from .._mixer.training import delta_mixer
from .._norm import gated_rms_norm
from ._cache import LayerCache, cache_among
from ._documents import Documents
from ._families import Family, Projections
from ._slices import Slice


def recurrence_forward(
    layer: Any,
    family: Family,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Documents | Slice | Tensor | None = None,
    **others: Any,
) -> Tensor:
    forward = _forward
    if hasattr(layer.conv1d, "_hf_hook"):  # accelerate loads an offloaded part's weights only when that part is called.
        from transformers.integrations.accelerate import force_accelerate_hooks

        forward = force_accelerate_hooks(["conv1d", family.norm, *["forget_gate"] * family.kda])(_forward)
    return forward(layer, family, hidden_states, cache_among(others) if cache is None else cache, attention_mask)


def _forward(layer: Any, family: Family, x: Tensor, cache: Any, mask: Documents | Slice | Tensor | None) -> Tensor:
    shape, mix = x.shape, partial(_mix, layer, family)
    if isinstance(mask, Slice):
        output = mask.recur(partial(family.project, layer, x), mix)
    elif isinstance(mask, Documents) and mask.packed:
        projections = family.project(layer, x.flatten(0, 1).unsqueeze(0))
        output = mix(*projections, cu_seqlens=mask.boundaries_on(x.device), cp_context=mask.context)[0]
    else:
        padding_mask = mask.padding_mask if isinstance(mask, Documents) else mask
        if padding_mask is not None:  # Zeros leave a zero state as it is.
            x = x * padding_mask.to(x).unsqueeze(-1)
        projections = family.project(layer, x)
        output = mix(*projections)[0] if cache is None else _mix_on_cache(layer, family, projections, cache)
    result: Tensor = getattr(layer, family.output)(output.reshape(*shape[:2], -1))
    return result


def _mix(
    layer: Any, family: Family, qkv: Tensor, g: Tensor, beta: Tensor, gate: Tensor, **options: Any
) -> tuple[Tensor, Any, Any]:
    norm = getattr(layer, family.norm)
    return delta_mixer(
        qkv,
        g,
        beta,
        gate.reshape(*beta.shape, -1),
        conv_weight=layer.conv1d.weight.squeeze(1),
        conv_bias=layer.conv1d.bias,
        key_heads=_key_sizes(layer, family)[0],
        norm_weight=norm.weight,
        eps=norm.variance_epsilon,
        activation=norm.activation,
        **_gate_options(layer, family),
        **options,
    )


def _mix_on_cache(layer: Any, family: Family, projections: Projections, cache: Any) -> Tensor:
    qkv, g, beta, gate = projections
    options: dict[str, Any] = _gate_options(layer, family) | dict.fromkeys(
        ("use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "use_gate_in_kernel"), True
    )
    chunked = partial(chunk_kda if family.kda else chunk_gated_delta_rule, **options)
    stepped = partial(fused_recurrent_kda if family.kda else fused_recurrent_gated_delta_rule, **options)
    states = LayerCache(cache, layer.layer_idx, qkv.shape[1])
    qkv = states.convolve(qkv, layer.conv1d.weight.squeeze(1), layer.conv1d.bias)
    heads, size = _key_sizes(layer, family)
    q, k, v = qkv.tensor_split([heads * size, 2 * heads * size], -1)
    inputs = {"q": q.unflatten(-1, (heads, size)), "k": k.unflatten(-1, (heads, size)), "g": g, "beta": beta}
    output = states.recur(chunked, stepped, inputs | {"v": v.unflatten(-1, (beta.shape[-1], -1))})
    norm = getattr(layer, family.norm)
    return gated_rms_norm(output, gate.reshape(output.shape), norm.weight, norm.variance_epsilon, norm.activation)


def _gate_options(layer: Any, family: Family) -> dict[str, Any]:
    gate = layer.forget_gate if family.kda else layer
    return {"allow_neg_eigval": getattr(layer, "allow_neg_eigval", False), "A_log": gate.A_log, "dt_bias": gate.dt_bias}


def _key_sizes(layer: Any, family: Family) -> tuple[int, int]:
    """H and K."""
    size = layer.head_dim if family.kda else layer.head_k_dim
    return (layer.qkv_dim if family.kda else layer.key_dim) // size, size
