"""Softmax attention over the keys that each query names."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._attention import RESULT, Result, fake_forward, fake_gradients, gradients, save
from .._autocast import autocast, is_autocasting
from .._checkpointing import kept_or
from .._context import Context, call_under, split_of
from .._failures import collective
from .._gradients import wants_gradient
from .._schemas import grouped
from .._split import Split, define_split
from .._tracing import is_traced


class Tensors(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    indices: Tensor
    cu_seqlens: Tensor | None


class Options(NamedTuple):
    group_size: int
    scale: float | None


_OP = "sparse_attention"
_STRUCTS = Tensors, Options


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    group_size: int = 1,
    scale: float | None = None,
    return_stats: bool = False,
    cp_context: Context | None = None,
) -> Tensor | Result:
    """softmax(scale * q k^T) v, where a query sees the tokens of its chosen groups that are not after it.

    Args:
        q: [T, H, D], float32, bfloat16 or float16, with D up to 256.
        k: [T, HK, D], of the type of q. H is a multiple of HK.
        v: [T, HK, DV], of the type of q, with DV up to 256.
        indices: int32 [T, K], as from `select_keys`: groups numbered from the start of the query's document, in any
            order. -1 chooses nothing. A query may name a group once, and none that starts after it. The CPU refuses
            any other index; a GPU stays in bounds.
        cu_seqlens: the N + 1 document boundaries; by default one document. Tokens past the last are padding.
        group_size: the consecutive tokens in a group.
        scale: by default D ** -0.5.
        return_stats: also return each row's largest scaled score, and its sum of exp(score - largest).
        cp_context: the tensors hold this rank's tokens, and the context's boundaries replace `cu_seqlens`.

    Returns:
        As `varlen_attention` does.
    """
    result = call_under(_OP, cp_context, _call, Tensors(q, k, v, indices, cu_seqlens), Options(group_size, scale))
    return result if return_stats else result[0]


def _call(context: Context | None, tensors: Tensors, options: Options) -> Result:
    if is_autocasting():
        tensors = tensors._replace(q=autocast(tensors.q, 1), k=autocast(tensors.k, 1), v=autocast(tensors.v, 1))
    split = split_of(context)
    if is_traced(_OP, tensors.q, tensors):
        return tuple(split.operator(_OP)(*tensors, *options, *split))
    if not wants_gradient(tensors):
        return _attend(tensors, options, split)
    result: Result = SparseAttention.apply(*tensors, options, split)
    return result


def _attend(tensors: Tensors, options: Options, split: Split, copy: bool = False) -> Result:
    return kept_or(tensors.q, partial(collective, split, _native.sparse_attention_forward, tensors, options), copy)


def _backward(tensors: Tensors, options: Options, split: Split, *others: Tensor) -> Result:
    deterministic = torch.are_deterministic_algorithms_enabled()
    return collective(split, _native.sparse_attention_backward, tensors, options, others[:3], others[3], deterministic)


_gradients = partial(gradients, _OP, f"{_OP}_backward", Tensors, _backward)


class SparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Result:
        tensors, options, split = grouped([Tensors], arguments)
        result = _attend(tensors, options, split)
        save(ctx, tensors, options, split, result)
        return result

    backward = staticmethod(_gradients)


def _save_for_gradients(ctx: Any, inputs: tuple[Any, ...], output: Result) -> None:
    tensors, options, split = grouped((*_STRUCTS, Split), inputs)
    save(ctx, tensors, options, split, output)


define_split(_OP, _STRUCTS, "", 3, partial(_attend, copy=True), fake_forward, (_save_for_gradients, _gradients))
define_split(f"{_OP}_backward", _STRUCTS, f"{RESULT}, Tensor grad_output", 3, _backward, fake_gradients)
