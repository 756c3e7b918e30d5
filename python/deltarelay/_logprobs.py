"""The log-probabilities of a language model's targets."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _native
from ._gradients import refuse_second_derivative, wants_gradient
from ._tracing import define, define_gradients, fake_like, is_traced


class Tensors(NamedTuple):
    logits: Tensor
    targets: Tensor


def target_logprobs(logits: Tensor, targets: Tensor, *, overwrite_logits: bool = False) -> Tensor:
    """logits[target] - logsumexp(logits) for each row, in float32.

    Args:
        logits: [..., V], float32, bfloat16 or float16. Any may be -inf.
        targets: [...], int32 or int64. A negative one gives 0 and a zero gradient. One of V or more raises on the CPU,
            and gives NaN on a GPU.
        overwrite_logits: the backward writes the gradient over the logits, so it can run only once. A traced call
            leaves them alone.

    Returns:
        float32 [...].
    """
    if not isinstance(overwrite_logits, bool):
        raise TypeError(f"target_logprobs: overwrite_logits must be a bool, got {type(overwrite_logits).__name__}")
    tensors = Tensors(logits, targets)
    output: Tensor
    if is_traced("target_logprobs", logits, tensors):
        output = torch.ops.deltarelay.logprobs(*tensors)[0]
    elif wants_gradient(tensors):
        output = Logprobs.apply(*tensors, overwrite_logits)
    else:
        output = _native.logprobs_forward(tensors)[0]
    return output


class Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, overwrite: bool) -> Tensor:
        output, logsumexp = _native.logprobs_forward(Tensors(logits, targets))
        ctx.save_for_backward(logits, targets, logsumexp)
        ctx.overwrite, ctx.overwritten = overwrite, None
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        if is_traced("target_logprobs", grad_output, [grad_output]):
            return *_gradients(ctx, grad_output), None
        refuse_second_derivative()
        logits, targets, logsumexp = ctx.saved_tensors
        # Under saved-tensor hooks, autograd compares no versions. A checkpoint brings new logits each time.
        if ctx.overwritten is not None and ctx.overwritten() is logits.untyped_storage():
            raise RuntimeError("target_logprobs: with overwrite_logits, the backward can run only once")
        gradient = _native.logprobs_backward(Tensors(logits.detach(), targets), logsumexp, grad_output, ctx.overwrite)
        if ctx.overwrite:
            torch.autograd.graph.increment_version(logits)
            ctx.overwritten = weakref.ref(logits.untyped_storage())
        return gradient, None, None


# What follows is the same call as operators, for tracers.


def _fake_forward(tensors: Tensors) -> tuple[Tensor, Tensor]:
    logits, rows = tensors.logits, tensors.logits.shape[:-1]
    return logits.new_empty(rows, dtype=torch.float32), logits.new_empty((*rows, 2), dtype=torch.float32)


def _backward(tensors: Tensors, logsumexp: Tensor, grad_output: Tensor) -> Tensor:
    return _native.logprobs_backward(tensors, logsumexp, grad_output, False)


def _save_for_gradients(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs, output[1])


def _gradients(ctx: Any, grad_output: Tensor, *_: Any) -> tuple[Tensor, None]:
    refuse_second_derivative()
    return torch.ops.deltarelay.logprobs_backward(*ctx.saved_tensors, grad_output), None


define("logprobs", [Tensors], "", 2, _native.logprobs_forward, _fake_forward)
define(
    "logprobs_backward",
    [Tensors],
    "Tensor logsumexp, Tensor grad_output",
    1,
    _backward,
    lambda tensors, *others: fake_like(tensors.logits),
)
define_gradients("logprobs", _save_for_gradients, _gradients)
