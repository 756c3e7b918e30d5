"""Moves between all tokens and one rank's. The number of operations does not depend on the documents."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor

from ._arguments import may_copy
from ._failures import collective
from ._gradients import for_inputs, wants_gradient
from ._memory import with_memory
from ._schemas import grouped
from ._split import Owner, Split, define_split, keep
from ._tracing import fake_like, is_traced, needs_operator


class Tokens(NamedTuple):
    x: Tensor
    dim: int
    length: int | SymInt  # The result's, along `dim`.


def shard(tokens: Tokens, split: Split, once: bool = False) -> Tensor:
    """With `once`, the copies of rank 0's decodes are zero."""
    if split.handle is None and not needs_operator(tokens.x):
        return _shard(tokens, split, once)
    is_traced("shard", tokens.x, tokens[:1])  # The operator would drop a tangent.
    local: Tensor = split.operator("shard")(*tokens, *split, once)
    return local


def _shard(tokens: Tokens, split: Split, once: bool, copy: bool = False) -> Tensor:
    (x, dim, _), owner = tokens, split.owner()
    if not may_copy(x):
        with_memory(x, "shard", "x")  # It raises.
    _check_length(tokens, owner)
    owner.may_be_cut_otherwise = False
    copied = owner.native.copied_tokens if once else 0
    if len(owner.ranges) > 1 or copied > 0:
        positions = _positions(owner, x.device)
        # PyTorch selects from a vector of fewer types.
        local = x.index_select(dim, positions) if x.dim() > 1 else x[:, None].index_select(0, positions).squeeze(1)
        if copied > 0:
            local.narrow(dim, 0, copied).zero_()
        return local
    begin, end = owner.ranges[0] if owner.ranges else (0, 0)
    local = x.narrow(dim, begin, end - begin)
    return local.clone(memory_format=torch.contiguous_format) if copy else local


def _check_length(tokens: Tokens, owner: Owner) -> None:
    if (length := tokens.x.shape[tokens.dim]) != owner.native.tokens:
        raise ValueError(f"shard: x must have all {owner.native.tokens} tokens along dim, got {length}")


def _positions(owner: Owner, device: torch.device) -> Tensor:
    """From pinned memory, the host does not wait for the copy."""
    return owner.positions.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else owner.positions


def gather(tokens: Tokens, split: Split) -> Tensor:
    whole: Tensor
    if is_traced("gather", tokens.x, tokens[:1]):
        whole = split.operator("gather")(*tokens, *split)
    else:
        whole = _Gather.apply(*tokens, split) if wants_gradient(tokens[:1]) else _gather(tokens, split)
    return whole


def _gather(tokens: Tokens, split: Split) -> Tensor:
    whole: Tensor = collective(split, lambda local, dim, context: context.gather(local, dim), tokens.x, tokens.dim)
    return whole


def _save(ctx: Any, tokens: Tokens, split: Split) -> None:
    ctx.dim, ctx.length = tokens.dim, tokens.x.shape[tokens.dim]
    keep(ctx, split)


def _gather_gradients(ctx: Any, grad_whole: Tensor) -> tuple[Tensor | None, ...]:
    return for_inputs(ctx, [shard(Tokens(grad_whole, ctx.dim, ctx.length), ctx.split, once=True)])


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        tokens, split = grouped([Tokens], arguments)
        _save(ctx, tokens, split)
        return _gather(tokens, split)

    backward = staticmethod(_gather_gradients)


def share_states(final_state: Tensor, split: Split) -> Tensor:
    if isinstance(final_state, Tensor) and is_traced("share_states", final_state, [final_state]):
        shared: Tensor = split.operator("share_states")(*split, final_state.detach())
        return shared
    return _share_states(split, final_state)


def _share_states(split: Split, final_state: Tensor) -> Tensor:
    shared: Tensor = collective(split, lambda state, _, context: context.share_states(state), final_state, None)
    return shared


# What follows is the same calls as operators, for tracers.


def _new_result(tokens: Tokens, *_: Any) -> Tensor:
    x, dim, length = tokens
    return x.new_empty((*x.shape[:dim], length, *x.shape[dim + 1 :]))


def _fake_shard(tokens: Tokens, split: Split, once: bool) -> Tensor:
    if split.handle is None:
        _check_length(tokens, split.owner())
    return _new_result(tokens)


def _shard_backward(tokens: Tokens, split: Split, once: bool) -> Tensor:
    (grad_local, dim, _), owner = tokens, split.owner()
    skipped = owner.native.copied_tokens if once else 0
    positions = _positions(owner, grad_local.device)[skipped:]
    return _new_result(tokens).zero_().index_copy_(dim, positions, grad_local.narrow(dim, skipped, len(positions)))


def _save_for_gradients(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tokens, split, *ctx.once = grouped([Tokens, Split], inputs)
    _save(ctx, tokens, split)


def _adjoint(name: str) -> Any:
    def gradients(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        return for_inputs(ctx, [ctx.split.operator(name)(incoming, ctx.dim, ctx.length, *ctx.split, *ctx.once)])

    return _save_for_gradients, gradients


define_split("shard", [Tokens], "bool once", 1, partial(_shard, copy=True), _fake_shard, _adjoint("shard_backward"))
define_split("shard_backward", [Tokens], "bool once", 1, _shard_backward, _new_result, _adjoint("shard"))
define_split("gather", [Tokens], "", 1, _gather, _new_result, (_save_for_gradients, _gather_gradients))
define_split("share_states", [], "Tensor final_state", 1, _share_states, lambda split, state: fake_like(state))
