"""What a forward saves and a backward gets, where a tracer sees only shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.fake_impl import allocate_size
from torch.utils._python_dispatch import _disable_current_modes

from . import _native
from ._split import Split


def fake_saved(
    saved_bytes: Callable[..., int], tensors: Any, options: Any, split: Split, size: int | None = None
) -> Tensor:
    """The buffer that a forward saves. Without a `size`, the library tells it if it can be shown the whole call."""
    if size is None:
        sizes = [each for x in tensors if x is not None for each in x.shape]
        if split.handle is None and all(isinstance(each, int) for each in sizes):
            context = None if split.context_id is None else split.owner().native
            with _disable_current_modes():
                size = saved_bytes(tensors._make(map(_stand_in, tensors)), options, context)
        else:  # `new_dynamic_size` would break the graph unless `fullgraph` is set.
            size = allocate_size(torch.library.get_ctx()._shape_env)
    saved: Tensor = tensors[1].new_empty(size, dtype=torch.uint8)
    return saved


def _stand_in(x: Tensor | None) -> Tensor | None:
    """One zero, repeated. The CPU's format serves for a device that is not there."""
    if x is None:
        return None
    on_gpu = x.is_cuda and torch.cuda.is_available() and _native.system_info().has_cuda
    return torch.zeros((), dtype=x.dtype, device=x.device if on_gpu else "cpu").expand(x.shape)


def note_states(ctx: Any, states: Sequence[Tensor], wanted: bool) -> None:
    """Where heads are split, the final states travel. A compiled graph does not know whether they are."""
    ctx.states_travel = ctx.split.handle is not None or (ctx.owner is not None and ctx.owner.native.splits_heads)
    ctx.state_shapes = [state.shape for state in states] if wanted else None
    ctx.set_materialize_grads(False)


def state_gradients(ctx: Any, given: Sequence[Tensor | None], model: Tensor) -> Sequence[Tensor | None]:
    """Where states travel, every rank needs their gradients, whatever its own loss used."""
    if ctx.state_shapes is None:
        return (None,) * len(given)
    return [
        model.new_zeros(shape, dtype=torch.float32) if gradient is None and ctx.states_travel else gradient
        for shape, gradient in zip(ctx.state_shapes, given, strict=True)
    ]
