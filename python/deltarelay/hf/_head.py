"""From the last hidden states to the loss or the tokens' log-probabilities, with the logits of one slice at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from .._logprobs import target_logprobs
from ._documents import OP
from ._forwards import Forward, is_linear, wrapped


def through_head(head: nn.Module, function: Forward, call: Callable[[], Any]) -> tuple[Any, Tensor]:
    """`call()`, in which the head gives `function(head, its forward, hidden states)`; and that value."""
    values: list[Tensor] = []

    def forward(stock: Forward, hidden: Tensor) -> Tensor:
        values.append(function(head, stock, hidden))
        return values[0]

    with wrapped(head, forward):
        result = call()
    # The gradient must pass FSDP's hooks on the way out, but those may have rounded the value.
    passed = result.logits.float()
    return result, values[0].detach().to(passed.device) + (passed - passed.detach()).nan_to_num(0)


def sliced_logprobs(
    targets: Tensor, size: int, temperature: float, module: Any, head: Forward, hidden: Tensor
) -> Tensor:
    """float32, of the shape of `targets`, and 0 where one is negative. The backward computes the logits again."""
    if is_linear(head):  # By then, accelerate may have offloaded the module's weight.
        head = partial(nn.functional.linear, weight=module.weight, bias=module.bias)

    def logprobs(x: Tensor, own: Tensor) -> Tensor:
        logits = head(x) if temperature == 1 else head(x) / temperature
        return target_logprobs(logits, own, overwrite_logits=True)

    slices = zip(*_rows(hidden, targets, size), strict=True)
    return torch.cat([checkpoint(logprobs, *each, use_reentrant=False) for each in slices]).view(targets.shape)


def sliced_loss(targets: Tensor, size: int, count: Tensor, module: Any, head: Forward, hidden: Tensor) -> Tensor:
    """The sum of the cross entropies over `count`. `head` is the forward of `module`."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    factor = -1 / count.to(hidden.device, torch.float32)
    is_product = is_linear(head) and module.bias is None
    # In float16, gradients need the loss scale that only the backward brings.
    if not (is_product and torch.is_grad_enabled() and dtype != torch.float16):
        return sliced_logprobs(targets, size, 1, module, head, hidden).sum() * factor
    loss: Tensor = _LinearLoss.apply(hidden, module.weight, targets, size, factor, dtype)
    return loss


class _LinearLoss(torch.autograd.Function):
    """All tokens weigh the same in a loss. So its gradients can follow each slice's logits at once, which spares the
    fourth product that computing those again would be."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, size: int, factor: Tensor, dtype: torch.dtype
    ) -> Tensor:
        grad_hidden, grad_weight = (
            x.new_zeros(x.shape) if needed else None
            for x, needed in zip((hidden, weight), ctx.needs_input_grad, strict=False)
        )
        matrix, sums = weight.to(dtype), []
        for index, (x, own) in enumerate(zip(*_rows(hidden, targets, size), strict=True)):
            x = x.to(dtype)
            logprobs, gradient = _with_gradient(x @ matrix.T, own, factor)
            sums.append(logprobs.sum())
            if grad_hidden is not None:
                grad_hidden.flatten(0, -2)[index * size :][:size] = gradient @ matrix
            if grad_weight is not None and grad_weight.dtype == dtype:
                grad_weight.addmm_(gradient.T, x)
            elif grad_weight is not None:
                grad_weight += gradient.T @ x
            del gradient
        ctx.save_for_backward(grad_hidden, grad_weight)
        return torch.stack(sums).sum() * factor

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        # With a dimension, the factor is not rounded to the gradients' type.
        scaled = (
            x if x is None else torch.mul(x, grad_loss.view(1), out=torch.empty_like(x)) for x in ctx.saved_tensors
        )
        return *scaled, None, None, None, None


def _with_gradient(logits: Tensor, targets: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    """The hooks keep the logits from a caller's, which might move them to the host."""
    with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
        logprobs = target_logprobs(logits.requires_grad_(), targets, overwrite_logits=True)
    return logprobs.detach(), torch.autograd.grad(logprobs, logits, factor.expand(logprobs.shape))[0]


def _rows(hidden: Tensor, targets: Tensor, size: int) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    if hidden.shape[:-1] != targets.shape:
        raise ValueError(
            f"{OP}: labels must have the logits' shape {list(hidden.shape[:-1])}, got {list(targets.shape)}"
        )
    return hidden.flatten(0, -2).split(size), targets.to(hidden.device).flatten().split(size)
