"""What the ops' autograd functions share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("deltarelay: the ops have no second derivative, so create_graph must be False")


def wants_gradient(tensors: tuple[Tensor | None, ...]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                return True
    return False


def zeros_if_none(grad_output: Tensor | None, like: Tensor) -> Tensor:
    return like.new_zeros(like.shape[-1]).expand(like.shape) if grad_output is None else grad_output


def for_inputs(ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """What a backward returns. The inputs that can have a gradient come first."""
    return tuple([gradients[index] if needed else None for index, needed in enumerate(ctx.needs_input_grad)])
