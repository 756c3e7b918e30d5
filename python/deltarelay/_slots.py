"""Calls that overwrite a pool of states. They have no gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._gradients import wants_gradient
from ._schemas import Structs
from ._tracing import LIBRARY, define, fake_like, is_traced


class Slots(NamedTuple):
    state_indices: Tensor | None = None
    has_initial_state: Tensor | None = None
    num_accepted_tokens: Tensor | None = None
    checkpoint_indices: Tensor | None = None
    checkpoint_every: int | None = None

    def any_given(self) -> bool:
        return not (
            self.state_indices is None
            and self.has_initial_state is None
            and self.num_accepted_tokens is None
            and self.checkpoint_indices is None
            and self.checkpoint_every is None
        )


NO_SLOTS = Slots()


def register_in_place(name: str, structs: Structs, implementation: Callable[..., Tensor], like: str) -> None:
    """An operator that takes `structs` and then the slots. Its result has the shape and type of tensor `like`."""

    def fake(tensors: Any, *_: Any) -> Tensor | None:
        return fake_like(getattr(tensors, like))

    define(name, (*structs, Slots), "", 1, implementation, fake, written="initial_state")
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


def call_in_place(op: str, name: str, eager: Callable[..., Tensor], tensors: Any, options: Any, slots: Slots) -> Tensor:
    """Runs the operator `name`, or its implementation `eager`. The pool is `tensors.initial_state`."""
    if is_traced(op, tensors[1], tensors):
        if wants_gradient(tensors):
            raise RuntimeError(f"{op}: a call that overwrites its states has no gradient; trace it under no_grad")
        traced: Tensor = getattr(torch.ops.deltarelay, name)(*tensors, *options, *slots)
        return traced
    output = eager(tensors, options, slots)
    torch.autograd.graph.increment_version(tensors.initial_state)
    if wants_gradient(tensors):
        output = _NoGradient.apply(op, output, *tensors)
    return output


def refuse_context(op: str, context: object) -> None:
    if context is not None:
        raise ValueError(f"{op}: cp_context must be None with state_indices, got a context")
