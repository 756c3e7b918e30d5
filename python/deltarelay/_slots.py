"""Calls that overwrite a pool of states. They have no gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ._context import Context, split_of
from ._failures import collective
from ._gradients import wants_gradient
from ._schemas import Structs
from ._tracing import LIBRARY, define, fake_like, is_traced, untraced, without_none


class Slots(NamedTuple):
    state_indices: Tensor | None = None
    has_initial_state: Tensor | None = None
    num_accepted_tokens: Tensor | None = None
    checkpoint_indices: Tensor | None = None
    checkpoint_every: int | None = None
    padding_slot: int | None = None
    checkpoint_offsets: Tensor | None = None
    checkpoint_states: Tensor | None = None
    draft_states: Tensor | None = None
    draft_indices: Tensor | None = None
    draft_parents: Tensor | None = None
    history_first: bool | None = None
    out: Tensor | None = None

    def first_given(self) -> str | None:
        if self.state_indices is not None:  # The usual case, and the quickest.
            return "state_indices"
        for index, value in enumerate(self):
            if value is not None:
                return self._fields[index]
        return None


NO_SLOTS = Slots()
Implementation = Callable[..., Tensor | None]  # It returns None where it was given `out`.


def register_in_place(name: str, structs: Structs, implementation: Implementation, like: str) -> None:
    """An operator that takes `structs` and then the slots. Its result is like tensor `like`, or empty with `out`."""

    def real(tensors: Any, options: Any, slots: Slots) -> Tensor:
        return without_none((implementation(tensors, options, None, slots),), tensors.initial_state)[0]

    def fake(tensors: Any, options: Any, slots: Slots) -> Tensor:
        output = fake_like(getattr(tensors, like) if slots.out is None else None)
        return without_none((output,), tensors.initial_state)[0]

    written = "initial_state", "initial_conv_state", "checkpoint_states", "draft_states", "out"
    define(name, (*structs, Slots), "", 1, real, fake, written=written)
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")


class _NoGradient(torch.autograd.Function):
    """Parameters require gradients even in a server, so only a backward is an error."""

    @staticmethod
    def forward(ctx: Any, op: str, output: Tensor, *inputs: Tensor | None) -> Tensor:
        ctx.op = op
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> None:
        raise RuntimeError(f"{ctx.op}: a call that overwrites its states has no gradient")


def call_in_place(
    op: str, name: str, eager: Implementation, tensors: Any, options: Any, slots: Slots, context: Context | None = None
) -> Tensor:
    """Runs the operator `name`, or its implementation `eager`. The pool is `tensors.initial_state`."""
    if context is not None and torch.compiler.is_dynamo_compiling():  # An operator cannot both write and be an effect.
        return untraced(call_in_place, op, name, eager, tensors, options, slots, context)
    if is_traced(op, tensors[1], tensors):
        if context is not None:
            raise RuntimeError(f"{op}: a call on a pool under a context cannot be traced")
        if wants_gradient(tensors):
            raise RuntimeError(f"{op}: a call that overwrites its states has no gradient; trace it under no_grad")
        traced: Tensor = getattr(torch.ops.deltarelay, name)(*tensors, *options, *slots)
        return traced if slots.out is None else slots.out
    output = (
        eager(tensors, options, None, slots)
        if context is None
        else collective(split_of(context), eager, tensors, options, slots)
    )
    increment_version(tensors.initial_state if slots.draft_states is None else slots.draft_states)
    for written in (slots.checkpoint_states, getattr(tensors, "initial_conv_state", None)):
        if written is not None:
            increment_version(written)
    if output is None:
        assert slots.out is not None
        increment_version(output := slots.out)
    if wants_gradient(tensors):
        output = _NoGradient.apply(op, output, *tensors)
    return output
