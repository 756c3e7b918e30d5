"""Softmax attention on packed documents, and the merge of its partial results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _native
from ._autocast import autocast, is_autocasting
from ._checkpointing import kept_or
from ._context import Context, call_under, split_of
from ._failures import collective, together
from ._gradients import for_inputs, refuse_second_derivative, wants_gradient, zeros_if_none
from ._schemas import grouped
from ._split import Split, define_split, keep
from ._tracing import define, fake_like, is_traced

Result = tuple[Tensor, Tensor, Tensor]
Window = tuple[int | None, int | None]


class Tensors(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    mask: Tensor | None


class Options(NamedTuple):
    causal: bool
    window_left: int | torch.SymInt | None
    window_right: int | torch.SymInt | None
    bottom_right: bool
    scale: float | None


_OP = "varlen_attention"
_STRUCTS = Tensors, Options
_FARTHEST = 2**62


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    causal: bool = False,
    window: Window = (None, None),
    bottom_right: bool = True,
    mask: Tensor | None = None,
    scale: float | None = None,
    return_stats: bool = False,
    cp_context: Context | None = None,
) -> Tensor | Result:
    """softmax(scale * q k^T) v within each document, in memory that is linear in the tokens.

    Args:
        q: [Tq, H, D], float32, bfloat16 or float16, with D up to 256.
        k: [Tk, HK, D], of the type of q. H is a multiple of HK.
        v: [Tk, HK, DV], of the type of q, with DV up to 256.
        cu_seqlens_q: the N + 1 document boundaries in q; by default one document. Tokens past the last are padding.
        cu_seqlens_k: the same in k and v; by default `cu_seqlens_q`.
        causal: hide the keys after a query's diagonal d.
        window: a query sees the keys from d - window[0] to d + window[1]. None is no bound, but -1 is one.
        bottom_right: d is the query's position in its document, plus that document's keys less its queries. If False,
            d is the position alone.
        mask: bool [Tq, Tk] or [H, Tq, Tk]. False hides a key that the other arguments would show.
        scale: by default D ** -0.5.
        return_stats: also return each row's largest scaled score, and its sum of exp(score - largest).
        cp_context: the tensors hold this rank's tokens, and the context's boundaries replace `cu_seqlens_q`. It
            excludes `cu_seqlens_k` and `mask`.

    Returns:
        The output [Tq, H, DV], or with `return_stats` (output, row_max, row_sum). The statistics are float32 [Tq, H],
        and carry no gradient. A query that sees no key gives 0, -inf and 0.
    """
    tensors = Tensors(q, k, v, cu_seqlens_q, cu_seqlens_k, mask)
    result = call_under(_OP, cp_context, _call, tensors, causal, window, bottom_right, scale)
    return result if return_stats else result[0]


def _call(
    context: Context | None,
    tensors: Tensors,
    causal: bool,
    window: Window,
    bottom_right: bool,
    scale: float | None,
) -> Result:
    if is_autocasting():
        tensors = tensors._replace(q=autocast(tensors.q, 1), k=autocast(tensors.k, 1), v=autocast(tensors.v, 1))
    options, split = options_of(_OP, causal, window, bottom_right, scale), split_of(context)
    result: Result
    if is_traced(_OP, tensors.q, tensors):
        result = tuple(split.operator("attention")(*tensors, *options, *split))
    elif wants_gradient(tensors):
        result = Attention.apply(*tensors, options, split)
    else:
        result = _attend(tensors, options, split)
    return result


def options_of(op: str, causal: bool, window: Window, bottom_right: bool, scale: float | None) -> Options:
    def bound(value: Any) -> Any:
        if isinstance(value, Integral) and not isinstance(value, bool):
            return max(-_FARTHEST, min(int(value), _FARTHEST))
        if value is None or isinstance(value, torch.SymInt):
            return value
        raise TypeError(f"{op}: window must hold integers or None, got {window!r}")

    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"{op}: window must be a pair (left, right), got {window!r}")
    left, right = bound(window[0]), bound(window[1])
    return Options(causal=causal, window_left=left, window_right=right, bottom_right=bottom_right, scale=scale)


def merge_attention(parts: Sequence[Result]) -> Result:
    """From the results of the same queries on disjoint sets of keys, their result on all those keys.

    Args:
        parts: one or more (output, row_max, row_sum), as `varlen_attention` returns them with `return_stats`.

    Returns:
        The same three. They are summed in float32, and the output has the type of the last part's. The statistics carry
        no gradient, so a merge has none either, and refuses parts that ask for one.
    """
    if not isinstance(parts, tuple | list) or not parts:
        raise ValueError(f"merge_attention: parts must be a list of one or more results, got {_describe(parts)}")
    for part in parts:
        if not isinstance(part, tuple | list) or len(part) != 3:
            raise TypeError(f"merge_attention: each part must be (output, row_max, row_sum), got {_describe(part)}")
        if wants_gradient(tuple(part)):
            raise ValueError("merge_attention: parts must be detached, as a merge has no gradient, got requires_grad")
    merged = (parts[0][0], parts[0][1], parts[0][2])
    for count, part in enumerate(parts[1:], 2):
        traced = is_traced("merge_attention", part[0], (*merged, *part))
        merged = (torch.ops.deltarelay.merge_attention if traced else _merge)(*merged, *part, count < len(parts))
    return merged


def _describe(value: Any) -> str:
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, tuple | list) else "")


def _merge(*arguments: Any) -> Result:
    return _native.attention_merge(arguments[:3], arguments[3:6], arguments[6])


def _attend(tensors: Tensors, options: Options, split: Split, copy: bool = False) -> Result:
    return kept_or(tensors.q, lambda: collective(split, _native.attention_forward, tensors, options), copy)


def _backward(tensors: Tensors, options: Options, split: Split, *others: Tensor) -> Result:
    deterministic = torch.are_deterministic_algorithms_enabled()
    return collective(split, _native.attention_backward, tensors, options, others[:3], others[3], deterministic)


def save(ctx: Any, tensors: tuple[Tensor | None, ...], options: Options, split: Split, result: Result) -> None:
    ctx.save_for_backward(*tensors, *result)
    ctx.options = options
    keep(ctx, split)
    ctx.mark_non_differentiable(*result[1:])
    ctx.set_materialize_grads(False)


def gradients(
    op: str, operator: str, struct: Any, backward: Callable[..., Any], ctx: Any, grad_output: Tensor | None, *_: Any
) -> tuple[Tensor | None, ...]:
    """After `save` of a `struct`. `operator` names the traced form of `backward`."""

    def run() -> Any:
        refuse_second_derivative()
        tensors, *result = grouped([struct], ctx.saved_tensors)
        incoming = zeros_if_none(grad_output, result[0])
        if is_traced(op, incoming, [incoming]):
            return ctx.split.operator(operator)(*tensors, *ctx.options, *ctx.split, *result, incoming)
        return backward(tensors, ctx.options, ctx.split, *result, incoming)

    if grad_output is None and ctx.split.documents is None:  # Other ranks would wait for this one's share.
        return (None,) * len(ctx.needs_input_grad)
    return for_inputs(ctx, together(ctx.owner, run))


_gradients = partial(gradients, _OP, "attention_backward", Tensors, _backward)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Result:
        tensors, (options, split) = Tensors._make(arguments[:-2]), arguments[-2:]
        result = _attend(tensors, options, split)
        save(ctx, tensors, options, split, result)
        return result

    backward = staticmethod(_gradients)


# What follows is the same calls as operators, for tracers.


def fake_result(model: Tensor, size: int, dtype: torch.dtype) -> Result:
    rows = model.shape[:2]
    row_max, row_sum = (model.new_empty(rows, dtype=torch.float32) for _ in range(2))
    return model.new_empty((*rows, size), dtype=dtype), row_max, row_sum


def _forward(tensors: Tensors, options: Options, split: Split) -> Result:
    return _attend(tensors, options, split, copy=True)  # A compiled graph reuses the memory of an operator's results.


def fake_forward(tensors: Any, *_: Any) -> Result:
    return fake_result(tensors.q, tensors.v.shape[2], tensors.q.dtype)


def fake_gradients(tensors: Any, *_: Any) -> tuple[Tensor | None, ...]:
    return fake_like(tensors.q), fake_like(tensors.k), fake_like(tensors.v)


def _save_for_gradients(ctx: Any, inputs: tuple[Any, ...], output: Result) -> None:
    tensors, options, split = grouped((*_STRUCTS, Split), inputs)
    save(ctx, tensors, options, split, output)


def _fake_merge(*arguments: Any) -> Result:
    output, wide = arguments[3], arguments[6]
    return fake_result(output, output.shape[2], torch.float32 if wide else output.dtype)


RESULT = "Tensor output, Tensor row_max, Tensor row_sum"
_NEXT_RESULT = "Tensor next_output, Tensor next_row_max, Tensor next_row_sum"

define_split("attention", _STRUCTS, "", 3, _forward, fake_forward, (_save_for_gradients, _gradients))
define_split("attention_backward", _STRUCTS, f"{RESULT}, Tensor grad_output", 3, _backward, fake_gradients)
define("merge_attention", (), f"{RESULT}, {_NEXT_RESULT}, bool wide", 3, _merge, _fake_merge)
