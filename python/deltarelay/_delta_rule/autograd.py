"""Routes a delta-rule call to the compiled module, through autograd where a gradient is wanted."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._arguments import Results
from .._context import together
from .._gradients import refuse_second_derivative, wants_gradient, zeros_if_none
from .._tracing import is_tracing
from . import operators  # noqa: F401 (it defines them)
from .arguments import DIFFERENTIABLE_COUNT, INITIAL_STATE, Options, Tensors


class DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Results:
        tensors = Tensors._make(arguments[:-3])
        ctx.options, ctx.context, output_final_state = arguments[-3:]
        output, final_state, saved = _native.forward(tensors, ctx.options, ctx.context, output_final_state, True)
        if tensors.cu_seqlens_cpu is not None:  # It has been checked, and is of no further use.
            tensors = tensors._replace(cu_seqlens_cpu=None)
        ctx.save_for_backward(*tensors, saved)
        # Where heads are split, states travel, so every rank needs their gradients whatever its own loss used.
        ctx.states_travel = ctx.context is not None and ctx.context.splits_heads
        ctx.set_materialize_grads(ctx.states_travel)
        return output, final_state

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, grad_final_state: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        *inputs, saved = ctx.saved_tensors
        tensors, needed = Tensors._make(inputs), ctx.needs_input_grad
        with_state = needed[INITIAL_STATE] or ctx.states_travel

        def run(context: _native.Context | None) -> tuple[Tensor | None, ...]:
            assert tensors.v is not None
            incoming = zeros_if_none(grad_output, tensors.v), grad_final_state
            return _native.backward(tensors, ctx.options, context, saved, *incoming, with_state)

        gradients = together(ctx.context, run)
        return gradients + (None,) * (len(needed) - DIFFERENTIABLE_COUNT)


def _eager(tensors: Tensors, options: Options, context: _native.Context | None, output_final_state: bool) -> Results:
    if wants_gradient(tensors):
        results: Results = DeltaRule.apply(*tensors, options, context, output_final_state)
        return results
    return _native.forward(tensors, options, context, output_final_state, False)[:2]


def delta_rule(
    tensors: Tensors, options: Options, context: _native.Context | None, output_final_state: bool
) -> Results:
    if context is None and is_tracing():
        save, size = wants_gradient(tensors), None
        if save and torch.compiler.is_compiling():
            from .saved_size import saved_size  # It imports the compiler, which takes seconds.

            size = saved_size(tensors, options)
        output, final_state, _ = torch.ops.deltarelay.delta_rule(*tensors, *options, output_final_state, save, size)
        return output, final_state if output_final_state else None
    return _eager(tensors, options, context, output_final_state)
