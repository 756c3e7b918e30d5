"""What the ops' autograd functions share."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd import forward_ad


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("deltarelay: the ops have no second derivative, so create_graph must be False")


def wants_gradient(tensors: tuple[Tensor | None, ...]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                return True
    # In forward mode an autograd function raises, where a direct call would drop the tangents.
    return forward_ad._current_level >= 0 and any(
        isinstance(tensor, Tensor) and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


def zeros_if_none(grad_output: Tensor | None, like: Tensor) -> Tensor:
    return like.new_zeros(like.shape[-1]).expand(like.shape) if grad_output is None else grad_output
