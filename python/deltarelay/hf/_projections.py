"""Several linear layers on one input. Called one by one, each writes a gradient of it, and autograd adds those up."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.modules import module as torch_modules

from ._forwards import is_linear

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_NARROW = 128  # Products with so few outputs are bound by reading their input, so they become one.


def project(x: Tensor, *groups: Sequence[Any]) -> Sequence[Tensor]:
    """For each group of layers, their outputs side by side."""
    layers = [layer for group in groups for layer in group]
    if _is_watched(x) or x.shape[1] == 1 or not all(map(_is_only_a_product, layers)):
        return [torch.cat([each(x) for each in group], -1) if group[1:] else group[0](x) for group in groups]
    weights = [[_autocast(layer.weight) for layer in group] for group in groups]
    narrow = {index: group[0] for index, group in enumerate(weights) if len(group) == 1 and len(group[0]) <= _NARROW}
    products = [group for index, group in enumerate(weights) if index not in narrow]
    products += [[torch.cat(list(narrow.values()))]] if narrow else []
    outputs = _Products.apply(list(map(len, products)), _autocast(x), *chain.from_iterable(products))
    wide, parts = iter(outputs), iter(outputs[-1].split(list(map(len, narrow.values())), -1) if narrow else ())
    return [next(parts if index in narrow else wide) for index in range(len(groups))]


def _is_watched(x: Tensor) -> bool:
    """Compilers look for the layers' own products. A checkpoint needs the same path twice, whatever hooks have come or
    gone in between."""
    return (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    )


def _autocast(x: Tensor) -> Tensor:
    device = x.device.type
    casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(device)) if casts else x


def _is_only_a_product(layer: Any) -> bool:
    """Adapters, quantisation, offloading and sharding all change a layer's class, forward, weight or hooks."""
    return (
        is_linear(layer.forward)
        and layer.forward.__self__ is layer
        and type(layer).__call__ is nn.Module.__call__
        and layer.bias is None
        and type(layer.weight) is nn.Parameter
        and not any(getattr(layer, name) or getattr(torch_modules, f"_global{name}") for name in _HOOKS)
    )


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, counts: list[int], x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        rows, remaining = x.flatten(0, -2), iter(weights)
        groups = [[next(remaining) for _ in range(count)] for count in counts]
        ctx.widths = [[len(weight) for weight in group] for group in groups]
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2:]) else None, *weights)
        outputs = tuple(x.new_empty(*x.shape[:-1], sum(widths)) for widths in ctx.widths)
        for weight, columns in zip(weights, _columns(outputs, ctx.widths), strict=True):
            torch.mm(rows, weight.T, out=columns)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), gradients, grad_x = ctx.saved_tensors, _columns(grad_outputs, ctx.widths), None
        if ctx.needs_input_grad[1]:
            # Only a wide product has the time to read what it adds to.
            first, *others = sorted(zip(gradients, weights, strict=True), key=lambda pair: len(pair[1]))
            grad_x = torch.mm(*first, out=first[0].new_empty(len(first[0]), first[1].shape[1]))  # Not autocast.
            for pair in others:
                grad_x.addmm_(*pair)
            grad_x = grad_x.unflatten(0, grad_outputs[0].shape[:-1])
        needed = zip(gradients, ctx.needs_input_grad[2:], strict=True)
        return None, grad_x, *(gradient.T @ x.flatten(0, -2) if wanted else None for gradient, wanted in needed)


def _columns(tensors: Sequence[Tensor], widths: list[list[int]]) -> list[Tensor]:
    return [part for x, own in zip(tensors, widths, strict=True) for part in x.flatten(0, -2).split(own, 1)]
