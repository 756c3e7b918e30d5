"""Calls that overwrite a pool of states. They have no gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ._gradients import wants_gradient
from ._schemas import Structs
from ._tracing import LIBRARY, define, fake_like, is_traced, without_none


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
        return without_none((implementation(tensors, options, slots),), tensors.initial_state)[0]

    def fake(tensors: Any, options: Any, slots: Slots) -> Tensor:
        output = fake_like(getattr(tensors, like) if slots.out is None else None)
        return without_none((output,), tensors.initial_state)[0]

    written = "initial_state", "checkpoint_states", "draft_states", "out"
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


def call_in_place(op: str, name: str, eager: Implementation, tensors: Any, options: Any, slots: Slots) -> Tensor:
    """Runs the operator `name`, or its implementation `eager`. The pool is `tensors.initial_state`."""
    if is_traced(op, tensors[1], tensors):
        if wants_gradient(tensors):
            raise RuntimeError(f"{op}: a call that overwrites its states has no gradient; trace it under no_grad")
        traced: Tensor = getattr(torch.ops.deltarelay, name)(*tensors, *options, *slots)
        return traced if slots.out is None else slots.out
    output = eager(tensors, options, slots)
    increment_version(tensors.initial_state if slots.draft_states is None else slots.draft_states)
    if slots.checkpoint_states is not None:
        increment_version(slots.checkpoint_states)
    if output is None:
        assert slots.out is not None
        increment_version(output := slots.out)
    if wants_gradient(tensors):
        output = _NoGradient.apply(op, output, *tensors)
    return output


def refuse_context(op: str, context: object) -> None:
    if context is not None:
        raise ValueError(f"{op}: cp_context must be None with state_indices, got a context")
