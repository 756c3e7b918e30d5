"""The gated RMS norm that follows the recurrence."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _native
from ._autocast import autocast, is_autocasting
from ._gradients import for_inputs, refuse_second_derivative, wants_gradient
from ._schemas import grouped
from ._tracing import define, define_gradients, fake_like, is_traced, without_none


class Tensors(NamedTuple):
    x: Tensor
    gate: Tensor
    weight: Tensor


class Options(NamedTuple):
    eps: float
    silu: bool


_OP = "gated_rms_norm"
_STRUCTS = Tensors, Options
_WEIGHT = Tensors._fields.index("weight")


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6, activation: str = "silu") -> Tensor:
    """x * rsqrt(mean(x^2) + eps) * weight * activation(gate) over the last dimension, in float32 with one rounding.

    Args:
        x: [..., D], float32, bfloat16 or float16.
        gate: of the shape and type of x.
        weight: [D], of any of those types.
        activation: "silu", which is also called "swish", or "sigmoid".

    Returns:
        A contiguous tensor of the shape and type of x.
    """
    if is_autocasting():
        x, gate = autocast(x, 0), autocast(gate, 0)
    tensors, options = Tensors(x, gate, weight), Options(eps=eps, silu=is_silu(_OP, activation))
    output: Tensor
    if is_traced(_OP, x, tensors):
        output = torch.ops.deltarelay.gated_norm(*tensors, *options)
    elif wants_gradient(tensors):
        output = GatedNorm.apply(*tensors, options)
    else:
        output = _native.norm_forward(tensors, options)
    return output


def is_silu(op: str, activation: str) -> bool:
    if activation not in ("silu", "swish", "sigmoid"):
        raise ValueError(f"{op}: activation must be 'silu', 'swish' or 'sigmoid', got {activation!r}")
    return activation != "sigmoid"


def _gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    refuse_second_derivative()
    tensors, others = Tensors._make(ctx.saved_tensors), (grad_output, ctx.needs_input_grad[_WEIGHT])
    if is_traced(_OP, grad_output, [grad_output]):
        return for_inputs(ctx, torch.ops.deltarelay.gated_norm_backward(*tensors, *ctx.options, *others))
    return for_inputs(ctx, _native.norm_backward(tensors, ctx.options, *others))


class GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        tensors, ctx.options = Tensors._make(arguments[:-1]), arguments[-1]
        output = _native.norm_forward(tensors, ctx.options)
        ctx.save_for_backward(*tensors)
        return output

    backward = staticmethod(_gradients)


# What follows is the same call as operators, for tracers.


def _backward(tensors: Tensors, *others: Any) -> tuple[Tensor, ...]:
    return without_none(_native.norm_backward(tensors, *others), tensors.x)


def _fake_backward(tensors: Tensors, options: Options, grad_output: Tensor, with_weight: bool) -> tuple[Tensor, ...]:
    return without_none(
        tuple(map(fake_like, (tensors.x, tensors.x, tensors.weight if with_weight else None))), tensors.x
    )


def _save_for_gradients(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors, ctx.options = grouped(_STRUCTS, inputs)
    ctx.save_for_backward(*tensors)


define("gated_norm", _STRUCTS, "", 1, _native.norm_forward, lambda tensors, options: fake_like(tensors.x))
define("gated_norm_backward", _STRUCTS, "Tensor grad_output, bool with_weight", 3, _backward, _fake_backward)
define_gradients("gated_norm", _save_for_gradients, _gradients)
