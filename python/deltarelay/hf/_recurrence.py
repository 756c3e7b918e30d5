"""The forward of a recurrent layer: its projections, the convolution, GDN or KDA, and its gated norm."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from .._convolution import causal_conv1d
from .._delta_rule.decoding import fused_recurrent_gated_delta_rule, fused_recurrent_kda
from .._delta_rule.training import chunk_gated_delta_rule, chunk_kda
from ._cache import LayerCache, cache_among
from ._documents import Documents
from ._families import Family


def recurrence_forward(
    layer: Any,
    family: Family,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Documents | Tensor | None = None,
    **others: Any,
) -> Tensor:
    forward = _forward
    if hasattr(layer.conv1d, "_hf_hook"):  # accelerate loads an offloaded part's weights only when that part is called.
        from transformers.integrations.accelerate import force_accelerate_hooks

        forward = force_accelerate_hooks(["conv1d", "forget_gate"] if family.kda else ["conv1d"])(_forward)
    return forward(layer, family, hidden_states, cache_among(others) if cache is None else cache, attention_mask)


def _forward(layer: Any, family: Family, x: Tensor, cache: Any, mask: Documents | Tensor | None) -> Tensor:
    shape = x.shape
    packing: dict[str, Any] = {}
    if isinstance(mask, Documents) and mask.packed:
        packing = {"cu_seqlens": mask.boundaries_on(x.device), "cp_context": mask.context}
        x = x.flatten(0, 1).unsqueeze(0)
    else:
        padding_mask = mask.padding_mask if isinstance(mask, Documents) else mask
        if padding_mask is not None:  # Zeros leave a zero state as it is.
            x = x * padding_mask.to(x).unsqueeze(-1)

    qkv, g, beta, output_gate = family.project(layer, x)
    weight, bias = layer.conv1d.weight.squeeze(1), layer.conv1d.bias
    gate = layer.forget_gate if family.kda else layer
    options = {
        "use_qk_l2norm_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
        "allow_neg_eigval": getattr(layer, "allow_neg_eigval", False),
        "use_gate_in_kernel": True,
        "A_log": gate.A_log,
        "dt_bias": gate.dt_bias,
    }
    chunked = partial(chunk_kda if family.kda else chunk_gated_delta_rule, **options)
    if cache is None:
        qkv, _ = causal_conv1d(qkv, weight, bias, activation="silu", **packing)
        output, _ = chunked(**_heads(layer, family, qkv), g=g, beta=beta, **packing)
    else:
        states = LayerCache(cache, layer.layer_idx, x.shape[1])
        inputs = {**_heads(layer, family, states.convolve(qkv, weight, bias)), "g": g, "beta": beta}
        stepped = partial(fused_recurrent_kda if family.kda else fused_recurrent_gated_delta_rule, **options)
        output = states.recur(chunked, stepped, inputs)

    value_dim = output.shape[-1]
    output = getattr(layer, family.norm)(output.reshape(-1, value_dim), output_gate.reshape(-1, value_dim))
    result: Tensor = getattr(layer, family.output)(output.reshape(*shape[:2], -1))
    return result


def _heads(layer: Any, family: Family, qkv: Tensor) -> dict[str, Tensor]:
    if family.kda:
        keys, key_dim, value_dim = layer.qkv_dim, layer.head_dim, layer.head_dim
    else:
        keys, key_dim, value_dim = layer.key_dim, layer.head_k_dim, layer.head_v_dim
    q, k, v = qkv.split([keys, keys, qkv.shape[-1] - 2 * keys], -1)
    return {
        "q": q.unflatten(-1, (-1, key_dim)),
        "k": k.unflatten(-1, (-1, key_dim)),
        "v": v.unflatten(-1, (-1, value_dim)),
    }
