"""The loss from which an indexer learns attention's weights."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._attention import gradients
from .._autocast import autocast, is_autocasting
from .._context import Context, call_under, split_of
from .._failures import as_operator, collective
from .._gradients import wants_gradient
from .._schemas import grouped
from .._split import Split, define_split, keep
from .._tracing import fake_like, is_traced, without_none


class Tensors(NamedTuple):
    index_q: Tensor
    index_k: Tensor
    weights: Tensor | None
    # The others are constants.
    q: Tensor
    k: Tensor
    row_max: Tensor
    row_sum: Tensor
    indices: Tensor | None
    cu_seqlens: Tensor | None


class Options(NamedTuple):
    group_size: int
    index_scale: float | None
    scale: float | None


_OP = "indexer_loss"
_STRUCTS = Tensors, Options
_LEARNED = Tensors._fields.index("q")


def indexer_loss(
    index_q: Tensor,
    index_k: Tensor,
    q: Tensor,
    k: Tensor,
    row_max: Tensor,
    row_sum: Tensor,
    indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    group_size: int = 1,
    weights: Tensor | None = None,
    index_scale: float | None = None,
    scale: float | None = None,
    cp_context: Context | None = None,
) -> Tensor:
    """KL(p || softmax(scores)) for each query, over the groups that `select_keys` scores.

    p is attention's weights, summed over the heads and each group's tokens, and scaled to sum to 1. It is a constant,
    so only `index_q`, `index_k` and `weights` get gradients.

    Args:
        index_q: the `q` of `select_keys`.
        index_k: its `k`.
        q: attention's queries [T, H, D], of the type of `index_q`.
        k: attention's keys [T, HK, D], likewise.
        row_max: float32 [T, H], from `sparse_attention` or a causal `varlen_attention` on q and k.
        row_sum: likewise.
        indices: as for `sparse_attention`. Only these groups count; by default all do, as in a warm-up.
        cu_seqlens: the N + 1 document boundaries; by default one document. Tokens past the last are padding.
        group_size: the consecutive tokens in a group.
        weights: the `weights` of `select_keys`.
        index_scale: its `scale`.
        scale: attention's.
        cp_context: the tensors hold this rank's tokens, and the context's boundaries replace `cu_seqlens`.

    Returns:
        float32 [T]. A query without a complete group, or without weight on any, gives 0.
    """
    tensors = Tensors(index_q, index_k, weights, q, k, row_max, row_sum, indices, cu_seqlens)
    return call_under(_OP, cp_context, _call, tensors, Options(group_size, index_scale, scale))


def _call(context: Context | None, tensors: Tensors, options: Options) -> Tensor:
    if is_autocasting():
        index_q, index_k, q, k = [autocast(x, 1) for x in (tensors.index_q, tensors.index_k, tensors.q, tensors.k)]
        tensors = tensors._replace(index_q=index_q, index_k=index_k, q=q, k=k)
    split, traced = split_of(context), is_traced(_OP, tensors.index_q, tensors)
    constants = [x.detach() if wants_gradient((x,)) else x for x in tensors[_LEARNED:]]  # type: ignore[union-attr]
    tensors = Tensors._make([*tensors[:_LEARNED], *constants])
    loss: Tensor
    if traced:
        loss = split.operator(_OP)(*tensors, *options, *split)[0]
    elif wants_gradient(tensors):
        loss = IndexerLoss.apply(*tensors, options, split)
    else:
        loss = collective(split, _native.indexer_loss_forward, tensors, options)[0]
    return loss


def _backward(tensors: Tensors, options: Options, split: Split, *others: Tensor) -> tuple[Tensor, ...]:
    deterministic = torch.are_deterministic_algorithms_enabled()
    return as_operator(_native.indexer_loss_backward)(tensors, options, split, *others, deterministic)


def _save(ctx: Any, tensors: Tensors, options: Options, split: Split, statistics: Tensor) -> None:
    ctx.save_for_backward(*tensors, statistics)
    ctx.options = options
    keep(ctx, split)


_gradients = partial(gradients, _OP, f"{_OP}_backward", Tensors, _backward)


class IndexerLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        tensors, options, split = grouped([Tensors], arguments)
        loss, statistics = collective(split, _native.indexer_loss_forward, tensors, options)
        _save(ctx, tensors, options, split, statistics)
        return loss

    backward = staticmethod(_gradients)


# What follows is the same calls as operators, for tracers.


def _fake_forward(tensors: Tensors, *_: Any) -> tuple[Tensor, Tensor]:
    q = tensors.index_q
    return q.new_empty(q.shape[0], dtype=torch.float32), q.new_empty((q.shape[0], 3), dtype=torch.float32)


def _fake_backward(tensors: Tensors, *_: Any) -> tuple[Tensor, ...]:
    return without_none(tuple(map(fake_like, tensors[:_LEARNED])), tensors.index_q)


def _save_for_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tensors, options, split = grouped((*_STRUCTS, Split), inputs)
    ctx.mark_non_differentiable(output[1])
    _save(ctx, tensors, options, split, output[1])


_forward = as_operator(_native.indexer_loss_forward)
define_split(_OP, _STRUCTS, "", 2, _forward, _fake_forward, (_save_for_gradients, _gradients))
define_split(f"{_OP}_backward", _STRUCTS, "Tensor statistics, Tensor grad_loss", _LEARNED, _backward, _fake_backward)
