"""What every op needs to be traced. Tracers see operators; eager calls skip the dispatcher, which is slower."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from ._memory import refuse_transformed
from ._schemas import Structs, flat, schema

Result = TypeVar("Result")

LIBRARY = torch.library.Library("deltarelay", "DEF")  # The operators last as long as this object.

# Every eager call asks these.
_dispatch_modes, _function_modes = torch._C._len_torch_dispatch_stack, torch._C._len_torch_function_stack
_in_jit_trace, _in_transform = torch._C._is_tracing, torch._C._are_functorch_transforms_active


def needs_operator(model: Any) -> bool:
    """Whether a compiler or a dispatch mode has to see the call, or `model`, one of its tensors, has only a shape."""
    return (
        is_compiling()
        or _dispatch_modes() > 0
        or (_function_modes() > 0 and torch._ops._len_torch_dispatch_stack_pre_dispatch() > 0)
        or (isinstance(model, Tensor) and (model.is_meta or isinstance(model, FakeTensor)))
    )


def is_traced(op: str, model: Any, tensors: Sequence[Any]) -> bool:
    """`needs_operator`, after refusing the tracers that would record nothing of the call."""
    if forward_ad._current_level >= 0 and any(_has_tangent(x) for x in tensors):
        raise NotImplementedError(f"{op}: the inputs must have no tangents, as there is no forward mode, got one")
    if is_compiling():
        return True
    if type(model) is Tensor and not (
        model.is_meta or _dispatch_modes() or _function_modes() or _in_jit_trace() or _in_transform()
    ):
        return False
    if _in_jit_trace():
        raise RuntimeError(f"{op}: torch.jit.trace cannot record the call; use torch.export or torch.compile")
    if _in_transform():
        for index, x in enumerate(tensors):
            if isinstance(x, Tensor):
                refuse_transformed(x, op, tensors._fields[index] if hasattr(tensors, "_fields") else "each tensor")
    # Among tensors with values, one on the meta device is for the compiled module to refuse.
    return needs_operator(model) and not (getattr(model, "is_meta", False) and any(_has_values(x) for x in tensors))


def _has_tangent(x: Any) -> bool:
    return isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None


def _has_values(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and not x.is_meta


def untraced(function: Callable[..., Result], *arguments: Any) -> Result:
    """For a call that no graph can hold, such as one that reads the values of tensors."""
    result: Result = (torch.compiler.disable(function) if is_compiling() else function)(*arguments)
    return result


def define(
    name: str,
    structs: Structs,
    others: str,
    results: int | None,
    implementation: Callable[..., Any],
    fake: Callable[..., Any],
    tags: Sequence[torch.Tag] = (),
    written: Sequence[str] = (),
) -> None:
    """Adds `torch.ops.deltarelay.<name>`, which returns so many tensors, or for None a list.

    It takes the fields of `structs`, and then what `others` declares. The two functions get the structs whole.
    """
    arguments = ", ".join(filter(None, [*schema(structs, written), others]))
    returns = "Tensor[]" if results is None else f"({', '.join(['Tensor'] * results)})"
    LIBRARY.define(f"{name}({arguments}) -> {returns}", tags=tags)
    LIBRARY.impl(name, flat(structs, implementation), "CompositeExplicitAutograd")
    torch.library.register_fake(f"deltarelay::{name}", flat(structs, fake), lib=LIBRARY)


def define_gradients(name: str, save: Callable[..., None], gradients: Callable[..., Any]) -> None:
    torch.library.register_autograd(f"deltarelay::{name}", gradients, setup_context=save, lib=LIBRARY)


def without_none(results: tuple[Tensor | None, ...], model: Tensor) -> tuple[Tensor, ...]:
    """An operator cannot return None, so an empty tensor stands for it."""
    return tuple(model.new_empty(0) if result is None else result for result in results)


def fake_like(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.new_empty(tensor.shape)
