"""What every op needs to be traced. Tracers see operators; eager calls skip the dispatcher, which is slower."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ._schemas import Structs, flat, schema

Result = TypeVar("Result")

LIBRARY = torch.library.Library("deltarelay", "DEF")  # The operators last as long as this object.


def is_tracing() -> bool:
    """Whether torch.compile, or a dispatch mode such as fake tensors, has to see the call as an operator."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def untraced(function: Callable[..., Result], *arguments: Any) -> Result:
    """For a call that no graph can hold, such as one that reads the values of tensors."""
    result: Result = (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*arguments)
    return result


def define(
    name: str,
    structs: Structs,
    others: str,
    results: int,
    implementation: Callable[..., Any],
    fake: Callable[..., Any],
    tags: Sequence[torch.Tag] = (),
    written: str | None = None,
) -> None:
    """Adds `torch.ops.deltarelay.<name>`, which returns so many tensors.

    It takes the fields of `structs`, and then what `others` declares. The two functions get the structs whole.
    """
    arguments = ", ".join(filter(None, [*schema(structs, written), others]))
    LIBRARY.define(f"{name}({arguments}) -> ({', '.join(['Tensor'] * results)})", tags=tags)
    LIBRARY.impl(name, flat(structs, implementation), "CompositeExplicitAutograd")
    torch.library.register_fake(f"deltarelay::{name}", flat(structs, fake), lib=LIBRARY)


def define_gradients(name: str, save: Callable[..., None], gradients: Callable[..., Any]) -> None:
    torch.library.register_autograd(f"deltarelay::{name}", gradients, setup_context=save, lib=LIBRARY)


def without_none(results: tuple[Tensor | None, ...], model: Tensor) -> tuple[Tensor, ...]:
    """An operator cannot return None, so an empty tensor stands for it."""
    return tuple(model.new_empty(0) if result is None else result for result in results)


def fake_like(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.new_empty(tensor.shape)


def fake_saved(model: Tensor, size: int | None) -> Tensor:
    """What a forward saves. Without a size, the back end decides."""
    return model.new_empty(torch.library.get_ctx().new_dynamic_size() if size is None else size, dtype=torch.uint8)
