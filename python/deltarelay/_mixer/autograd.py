"""Routes a call of the mixer to the compiled module, through autograd where a gradient is wanted."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._context import Context, split_of
from .._failures import collective, together
from .._gradients import for_inputs, refuse_second_derivative, wants_gradient, zeros_if_none
from .._saved import note_states, state_gradients
from .._split import Split, keep
from .._tracing import is_traced
from .arguments import OP, Options, Results, Tensors


def mixer(tensors: Tensors, options: Options, context: Context | None, with_states: bool) -> Results:
    split, save = split_of(context), wants_gradient(tensors)
    if is_traced(OP, tensors.qkv, tensors):
        size = None
        if save and context is None and torch.compiler.is_compiling():
            from .saved_size import saved_size  # It imports the compiler, which takes seconds.

            size = saved_size(tensors, options)
        output, *states, _ = split.operator("mixer")(*tensors, *options, *split, bool(with_states), save, size)
        return (output, states[0], states[1]) if with_states else (output, None, None)
    if save:
        results: Results = Mixer.apply(*tensors, options, split, with_states)
        return results
    return collective(split, _native.mixer_forward, tensors, options, with_states, False)[:3]


def remember(ctx: Any, tensors: Tensors, options: Options, split: Split, with_states: bool, results: Any) -> None:
    ctx.save_for_backward(*tensors, results[3])
    ctx.options = options
    keep(ctx, split)
    note_states(ctx, results[1:3], with_states)


def gradients(ctx: Any, grad_output: Tensor | None, *grad_states: Tensor | None) -> tuple[Tensor | None, ...]:
    def run() -> Any:
        refuse_second_derivative()
        *inputs, saved = ctx.saved_tensors
        tensors = Tensors._make(inputs)
        incoming = zeros_if_none(grad_output, tensors.gate), *state_gradients(ctx, grad_states[:2], tensors.gate)
        if is_traced(OP, incoming[0], incoming):
            return ctx.split.operator("mixer_backward")(*tensors, *ctx.options, *ctx.split, saved, *incoming)
        return collective(ctx.split, _native.mixer_backward, tensors, ctx.options, saved, *incoming)

    return for_inputs(ctx, together(ctx.owner, run))


class Mixer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Results:
        tensors, (options, split, with_states) = Tensors._make(arguments[:-3]), arguments[-3:]
        results = collective(split, _native.mixer_forward, tensors, options, with_states, True)
        remember(ctx, tensors, options, split, with_states, results)
        return results[:3]

    backward = staticmethod(gradients)
