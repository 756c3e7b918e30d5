"""Routes a delta-rule call to the compiled module, through autograd where a gradient is wanted."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._arguments import Results
from .._context import Context, split_of
from .._failures import collective, together
from .._gradients import for_inputs, refuse_second_derivative, wants_gradient, zeros_if_none
from .._saved import note_states, state_gradients
from .._split import ALONE, Split, keep
from .._tracing import is_traced
from .arguments import INITIAL_STATE, Options, Tensors


def delta_rule(op: str, tensors: Tensors, options: Options, context: Context | None, with_state: bool) -> Results:
    tensors, split, save = tensors.widened(), split_of(context), wants_gradient(tensors)
    if is_traced(op, tensors.k, tensors):
        size = None
        if save and context is None and torch.compiler.is_compiling():
            from .saved_size import saved_size  # It imports the compiler, which takes seconds.

            size = saved_size(tensors, options)
        output, state, _ = split.operator("delta_rule")(*tensors, *options, *split, bool(with_state), save, size)
        return output, state if with_state else None
    if not save:
        return collective(split, _native.forward, tensors, options, with_state, False)[:2]
    results: Results = (
        DeltaRule.apply(*tensors, options, with_state)
        if context is None
        else SplitDeltaRule.apply(*tensors, options, split, with_state)
    )
    return results


def remember(ctx: Any, tensors: Tensors, options: Options, split: Split, with_state: bool, results: Any) -> None:
    if tensors.cu_seqlens_cpu is not None:  # It has been checked, and is of no further use.
        tensors = tensors._replace(cu_seqlens_cpu=None)
    ctx.save_for_backward(*tensors, results[2])
    ctx.options = options
    keep(ctx, split)
    note_states(ctx, results[1:2], with_state)


def gradients(ctx: Any, grad_output: Tensor | None, *grad_states: Tensor | None) -> tuple[Tensor | None, ...]:
    def run() -> Any:
        refuse_second_derivative()
        *inputs, saved = ctx.saved_tensors
        tensors = Tensors._make(inputs)
        assert tensors.v is not None
        incoming = zeros_if_none(grad_output, tensors.v), *state_gradients(ctx, grad_states[:1], tensors.v)
        others = saved, *incoming, ctx.needs_input_grad[INITIAL_STATE] or ctx.states_travel
        if is_traced(ctx.options.op(), incoming[0], incoming):
            return ctx.split.operator("delta_rule_backward")(*tensors, *ctx.options, *ctx.split, *others)
        return collective(ctx.split, _native.backward, tensors, ctx.options, *others)

    return for_inputs(ctx, together(ctx.owner, run))


class SplitDeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Results:
        tensors, (options, split, with_state) = Tensors._make(arguments[:-3]), arguments[-3:]
        results = collective(split, _native.forward, tensors, options, with_state, True)
        remember(ctx, tensors, options, split, with_state, results)
        return results[:2]

    backward = staticmethod(gradients)


class DeltaRule(torch.autograd.Function):
    """Without a context. A short call is bound by the host, and would spend a tenth of its time on what ranks need."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Results:
        *inputs, ctx.options, with_state = arguments
        results = _native.forward(Tensors(*inputs), ctx.options, None, with_state, True)
        ctx.save_for_backward(*inputs[:-1], results[2])  # All but cu_seqlens_cpu.
        ctx.set_materialize_grads(False)
        return results[:2]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, grad_state: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        *inputs, saved = ctx.saved_tensors
        tensors, options = Tensors(*inputs), ctx.options
        assert tensors.v is not None
        incoming = zeros_if_none(grad_output, tensors.v), grad_state
        others = saved, *incoming, ctx.needs_input_grad[INITIAL_STATE]
        if is_traced(options.op(), incoming[0], incoming):
            return for_inputs(ctx, torch.ops.deltarelay.delta_rule_backward(*tensors, *options, *ALONE, *others))
        return *_native.backward(tensors, options, None, *others), None, None, None, None
