"""Softmax attention on keys and values that are linear in one compact vector of each token."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _native
from ._attention import RESULT, Options, Result, Window, fake_result, gradients, options_of, save, varlen_attention
from ._autocast import autocast, is_autocasting
from ._checkpointing import kept_or
from ._context import Context, call_under, split_of
from ._failures import collective
from ._gradients import wants_gradient
from ._memory import with_memory
from ._schemas import grouped
from ._split import Split, define_split
from ._tracing import fake_like, is_traced


class Tensors(NamedTuple):
    q: Tensor
    latent: Tensor
    to_keys: Tensor  # [H, D, C]
    to_values: Tensor  # [H, DV, C]


_OP = "latent_attention"
_STRUCTS = Tensors, Options


def latent_attention(
    q: Tensor,
    latent: Tensor,
    weight: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    causal: bool = False,
    window: Window = (None, None),
    scale: float | None = None,
    return_stats: bool = False,
    cp_context: Context | None = None,
) -> Tensor | Result:
    """`varlen_attention` for multi-head latent attention. Under a context only `latent` travels, and each rank expands
    the keys that its queries see.

    Args:
        q: [T, H, D].
        latent: [T, R + S], of the type of q. Its last S channels end every head's key, as the rotary part does.
        weight: [H (D - S + DV), R], likewise. From the first R channels it makes, head by head, the rest of the key and
            then the value. Under a context the ranks' gradients of it sum to the whole.
    """
    result: Result = call_under(_OP, cp_context, _call, q, latent, weight, cu_seqlens, causal, window, scale)
    return result if return_stats else result[0]


def _call(
    context: Context | None,
    q: Tensor,
    latent: Tensor,
    weight: Tensor,
    cu_seqlens: Tensor | None,
    causal: bool,
    window: Window,
    scale: float | None,
) -> Any:
    traced = is_traced(_OP, q, (q, latent, weight))
    for name, x in (("q", q), ("latent", latent), ("weight", weight)):  # PyTorch's own products read them.
        if not isinstance(x, Tensor):
            raise TypeError(f"{_OP}: {name} must be a tensor, got {type(x).__name__}")
        if not traced:
            with_memory(x, _OP, name)
            if x.dim() > 0 and len(x) > _native.most_tokens:
                raise ValueError(f"{_OP}: {name} must have at most {_native.most_tokens} tokens, got {len(x)}")
    if is_autocasting():
        q, latent, weight = (autocast(x, 1) for x in (q, latent, weight))
    tensors = Tensors(q, latent, *_matrices(q, latent, weight))
    if context is None:
        k, v = ((latent @ matrix.flatten(0, 1).T).unflatten(1, matrix.shape[:2]) for matrix in tensors[2:])
        return varlen_attention(q, k, v, cu_seqlens, causal=causal, window=window, scale=scale, return_stats=True)
    options, split = options_of(_OP, causal, window, True, scale), split_of(context)
    if traced:
        return tuple(split.operator(_OP)(*tensors, *options, *split))
    return (
        LatentAttention.apply(*tensors, options, split) if wants_gradient(tensors) else _attend(tensors, options, split)
    )


def _matrices(q: Tensor, latent: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """With the shared channels as a block of the identity, one product writes whole keys, and no copy follows."""
    for name, x, dims in (("q", q, 3), ("latent", latent, 2), ("weight", weight, 2)):
        if x.dim() != dims or x.dtype != q.dtype or x.device != q.device:
            raise ValueError(
                f"{_OP}: {name} must have {dims} dimensions, and the type and device of q,"
                f" got {x.dtype} {list(x.shape)} on {x.device}"
            )
    (_, heads, size), channels, (rows, rank) = q.shape, latent.shape[1], weight.shape
    shared = channels - rank
    if not 0 <= shared <= size or heads == 0 or rows % heads or rows // heads <= size - shared:
        raise ValueError(
            f"{_OP}: weight must have shape [H (D - S + DV), R], with H = {heads}, D = {size} and R + S = {channels},"
            f" got {list(weight.shape)}"
        )
    own, to_values = (
        torch.nn.functional.pad(weight, (0, shared)).unflatten(0, (heads, -1)).tensor_split([size - shared], 1)
    )
    passed = weight.new_ones(channels).diag()[rank:].expand(heads, -1, -1)
    return torch.cat([own, passed], 1), to_values.contiguous()


def _expand(tensors: Tensors, latent: Tensor, first_head: int, k: Tensor, v: Tensor, *_: Tensor | None) -> None:
    for matrix, x in zip(tensors[2:], (k, v), strict=True):
        torch.mm(latent, matrix.detach().narrow(0, first_head, x.shape[1]).flatten(0, 1).T, out=x.flatten(1))


def _contract(tensors: Tensors, sums: list[Tensor], latent: Tensor, first_head: int, *others: Tensor) -> None:
    """Adds the matrices' gradients to `sums`. Products with `out` are safe from autocast."""
    k, v, grad_k, grad_v, grad_latent = others
    grad_latent.zero_()
    for matrix, total, room, gradient in zip(tensors[2:], sums, (k, v), (grad_k, grad_v), strict=True):
        own, own_total = (x.detach().narrow(0, first_head, k.shape[1]).flatten(0, 1) for x in (matrix, total))
        rounded = (gradient if gradient.dtype == room.dtype else room.copy_(gradient)).flatten(1)
        grad_latent += torch.mm(rounded, own, out=torch.empty_like(latent))
        own_total += torch.mm(rounded.T, latent, out=torch.empty_like(own))


def _attend(tensors: Tensors, options: Options, split: Split, copy: bool = False) -> Result:
    expand = partial(_expand, tensors)
    return kept_or(
        tensors.q, lambda: collective(split, _native.latent_attention_forward, tensors, options, expand), copy
    )


def _backward(tensors: Tensors, options: Options, split: Split, *others: Tensor) -> tuple[Tensor, ...]:
    sums = [x.new_zeros(x.shape, dtype=torch.float32) for x in tensors[2:]]
    products = partial(_expand, tensors), partial(_contract, tensors, sums)
    rest = others[:3], others[3], torch.are_deterministic_algorithms_enabled()
    of_tokens = collective(split, _native.latent_attention_backward, tensors, options, *products, *rest)
    return *of_tokens, *(x.to(tensors.q.dtype) for x in sums)


_gradients = partial(gradients, _OP, f"{_OP}_backward", Tensors, _backward)


class LatentAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Result:
        tensors, (options, split) = Tensors._make(arguments[:-2]), arguments[-2:]
        result = _attend(tensors, options, split)
        save(ctx, tensors, options, split, result)
        return result

    backward = staticmethod(_gradients)


# What follows is the same calls as operators, for tracers.


def _fake_forward(tensors: Tensors, *_: Any) -> Result:
    return fake_result(tensors.q, tensors.to_values.shape[1], tensors.q.dtype)


def _fake_backward(tensors: Tensors, *_: Any) -> tuple[Tensor | None, ...]:
    return tuple(map(fake_like, tensors))


def _save_for_gradients(ctx: Any, inputs: tuple[Any, ...], output: Result) -> None:
    tensors, options, split = grouped((*_STRUCTS, Split), inputs)
    save(ctx, tensors, options, split, output)


define_split(_OP, _STRUCTS, "", 3, partial(_attend, copy=True), _fake_forward, (_save_for_gradients, _gradients))
define_split(f"{_OP}_backward", _STRUCTS, f"{RESULT}, Tensor grad_output", 4, _backward, _fake_backward)
