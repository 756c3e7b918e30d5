"""The forwards of attention layers whose keys an indexer selects. As in transformers, the indexer gets no gradient."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._sparse.attention import sparse_attention
from .._sparse.selection import select_keys
from ._documents import OP, Documents
from ._forwards import Forward, own_parameter
from ._slices import Slice, as_one_row
from ._windows import meet, windows

Mask = Documents | Slice


def indexed_forward(
    stock: Forward, names: tuple[str, ...], layer: Any, forward: Forward, /, *given: Any, **arguments: Any
) -> Any:
    """`names` are those of the stock forward's positional parameters. That one serves transformers' own masks."""
    named = dict(zip(names, given, strict=False)) | arguments
    mask, hidden = named.get("attention_mask"), named["hidden_states"]
    if not isinstance(mask, Mask):
        return stock(*given, **arguments)
    if layer.training and layer.attention_dropout:
        raise ValueError(f"{OP}: attention_dropout must be 0 in training, got {layer.attention_dropout}")
    output, *others = forward(layer, as_one_row(hidden), mask, named)
    return output.view(hidden.shape), *others


def _attend(layer: Any, choose: Callable[..., Tensor], *tensors: Tensor, **where: Any) -> tuple[Tensor, Tensor]:
    """The tensors are q, k and v, and then those from which `choose` makes the indices. All are [1, T, ...]."""
    with torch.no_grad():
        indices = choose(*tensors[3:], **where)
    q, k, v = (x.squeeze(0).to(tensors[2].dtype) for x in tensors[:3])  # Under autocast, rotation widens q and k.
    output = sparse_attention(q, k, v, indices, group_size=layer.config.index_group_size, scale=layer.scaling, **where)
    return output.unsqueeze(0), indices  # type: ignore[union-attr]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Of x [1, T, heads, size], the first R channels turn in pairs, one from each half. The angles are [1, T, R]."""
    half = cos.shape[-1] // 2
    first, second, rest = x.tensor_split([half, 2 * half], -1)
    turned = x[..., : 2 * half] * cos.unsqueeze(2) + torch.cat([-second, first], -1) * sin.unsqueeze(2)
    return torch.cat([turned, rest], -1)


def qwen4(layer: Any, x: Tensor, mask: Mask, arguments: dict[str, Any]) -> tuple[Tensor, None]:
    indexer, rows = layer.indexer, arguments["hidden_states"].shape[:2]
    cos, sin = (as_one_row(each.expand(*rows, -1)) for each in arguments["position_embeddings"])
    q, gate = layer.q_proj(x).unflatten(2, (-1, 2, layer.head_dim)).unbind(3)

    def project() -> list[Tensor]:
        k, v = (projection(x).unflatten(2, (-1, layer.head_dim)) for projection in (layer.k_proj, layer.v_proj))
        with torch.no_grad():
            heads = indexer.index_qk_proj(x).unflatten(2, (-1, indexer.index_head_dim))
            index_q = _rotated(indexer.q_layernorm(heads[:, :, :-1]), cos, sin).to(heads.dtype)
            by_token = torch.cat([heads[:, :, -1], cos, sin], 2)
        return [_rotated(layer.q_norm(q), cos, sin), _rotated(layer.k_norm(k), cos, sin), v, index_q, by_token]

    output, _ = meet(mask, x.device, project, partial(_attend, layer, partial(_qwen4_indices, indexer)))
    return layer.o_proj((output * gate.sigmoid()).flatten(2)), None


def _qwen4_indices(indexer: Any, q: Tensor, by_token: Tensor, **where: Any) -> Any:
    """A group's key is the mean of its tokens', at the position of the first."""
    size, group_size = indexer.index_head_dim, indexer.compress_ratio
    groups = windows(by_token, group_size, **where)
    k = indexer.k_layernorm(groups[..., :size].mean(2, keepdim=True, dtype=torch.float32).to(q.dtype))
    k = _rotated(k, *groups[:, :, 0, size:].chunk(2, 2)).to(q.dtype)
    return select_keys(q[0], k[0, :, 0], indexer.token_budget, group_size=group_size, **where)


def glm5(layer: Any, x: Tensor, mask: Mask, arguments: dict[str, Any]) -> tuple[Tensor, None, Tensor | None]:
    """The last result is the indices, if the next layer shares them."""
    indexer, shared = layer.indexer, arguments.get("prev_topk_indices")
    if indexer is None and shared is None:
        raise ValueError(f"{OP}: a layer of indexer_types 'shared' must follow one with an indexer, got none before it")

    def project() -> list[Tensor]:
        compact_q = layer.q_a_layernorm(layer.q_a_proj(x))
        q = layer.q_b_proj(compact_q).unflatten(2, (layer.num_heads, -1))
        expanded = layer.kv_b_proj(layer.kv_a_layernorm(layer.kv_a_proj_with_mqa(x))).unflatten(
            2, (layer.num_heads, -1)
        )
        vectors = [q, *expanded.tensor_split([layer.qk_head_dim], 3)]
        if shared is not None and indexer is None:
            return [*vectors, as_one_row(shared)]
        with torch.no_grad():
            index_q = indexer.wq_b(compact_q).unflatten(2, (indexer.n_heads, -1))
            gates = torch.nn.functional.linear(x, own_parameter(indexer, "index_kpool_compress_gate"))
            weights = indexer.weights_proj(x.to(indexer.weights_proj.weight.dtype)).float() * indexer.n_heads**-0.5
            return [*vectors, index_q, torch.cat([indexer.k_norm(indexer.wk(x)), gates], 2), weights]

    choose = (lambda indices, **_: indices[0]) if indexer is None else partial(_glm5_indices, indexer)
    output, indices = meet(mask, x.device, project, partial(_attend, layer, choose))
    return layer.o_proj(output.flatten(2)), None, shared_indices(layer, indices, arguments["hidden_states"])


def shared_indices(layer: Any, indices: Tensor | None, hidden: Tensor) -> Tensor | None:
    """[B, T, K], or None unless the next layer shares the attention layer's indices."""
    return indices.unflatten(0, hidden.shape[:2]) if indices is not None and layer.next_skip_topk else None


def _glm5_indices(indexer: Any, q: Tensor, by_token: Tensor, weights: Tensor, **where: Any) -> Any:
    """In each channel, a group's key is a softmax's mean of its tokens'."""
    keys, gates = windows(by_token, indexer.index_kpool, **where).chunk(2, 3)
    shares = (gates.float() + own_parameter(indexer, "index_kpool_compress_ape").float()).softmax(2)
    k = (shares.to(keys.dtype) * keys).sum(2).to(q.dtype)
    options = {"group_size": indexer.index_kpool, "include_tail": indexer.index_kpool_always_select_tail}
    return select_keys(q[0], k[0], indexer.index_topk, weights=weights[0], **options, **where)
