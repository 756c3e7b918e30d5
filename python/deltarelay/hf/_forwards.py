"""Replaces a module object's forward: until it is restored, or for the length of one call."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

from torch import Tensor, nn

from .._tracing import untraced

Forward = Callable[..., Any]

_WRAPPER: ContextVar[Forward] = ContextVar("deltarelay.hf.wrapped")


def replace_forward(module: nn.Module, forward: Forward) -> None:
    attributes, name = vars(module), _forward_name(module)
    attributes["_deltarelay_forwards"] = *attributes.get("_deltarelay_forwards", ()), (attributes.get(name), forward)
    attributes[name] = forward
    attributes["_replicate_for_data_parallel"] = partial(_replica, module)


def wrap_forward(module: nn.Module, wrapper: Forward, *leading: Any) -> None:
    """The forward becomes `wrapper(stock, names of its parameters, *leading, ...)`, and keeps its signature."""
    stock = getattr(module, _forward_name(module))
    forward = partial(wrapper, stock, parameter_names(module), *leading)
    replace_forward(module, update_wrapper(forward, stock, updated=()))


def parameter_names(module: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(type(module).forward).parameters)[1:]


def is_linear(forward: Forward) -> bool:
    return getattr(forward, "__func__", None) is nn.Linear.forward


def own_parameter(module: nn.Module, name: str) -> Any:
    """Of a module that is not called, and whose weights accelerate would therefore not load."""
    if not hasattr(module, "_hf_hook"):
        return getattr(module, name)
    from accelerate.utils import align_module_device

    with align_module_device(module):
        return getattr(module, name)


def is_outermost(module: nn.Module) -> bool:
    """Whether the last forward that was put on the module from here is still there."""
    attributes = vars(module)
    return any(
        attributes.get(_forward_name(module)) is ours for _, ours in attributes.get("_deltarelay_forwards", ())[-1:]
    )


def reinstate_forwards(modules: Sequence[nn.Module]) -> None:
    """The package `kernels` gives a layer its class's forward, or another's, whenever a model changes its mode."""
    for module in modules:
        if isinstance(getattr(module, _forward_name(module)), MethodType):
            untraced(_reinstate, module)


def _reinstate(module: nn.Module) -> None:
    attributes, name = vars(module), _forward_name(module)
    is_of_a_class = re.fullmatch(r"\w+\.forward", getattr(module, name).__qualname__)  # Any other may call ours.
    if is_of_a_class and "_deltarelay_forwards" in attributes:
        attributes[name] = attributes["_deltarelay_forwards"][-1][1]


def restore_forward(module: nn.Module, unless_replaced: bool) -> None:
    attributes, name = vars(module), _forward_name(module)
    replaced = attributes.pop("_deltarelay_forwards", ())
    if not replaced:
        return
    del attributes["_replicate_for_data_parallel"]
    for stock, ours in reversed(replaced):
        if not unless_replaced or attributes.get(name) is ours:
            attributes[name] = stock or type(module).forward.__get__(module)
    if name == "forward" and attributes.get(name) == type(module).forward.__get__(module):
        del attributes[name]


def _replica(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies a module's attributes, which would go on calling the original."""
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)

    def rebound(x: Any) -> Any:
        if isinstance(x, partial):
            return update_wrapper(partial(x.func, *map(rebound, x.args), **x.keywords), x, updated=())
        if isinstance(x, MethodType):
            return MethodType(x.__func__, rebound(x.__self__))
        return replica if x is module else x

    attributes = vars(replica)
    for name in attributes.keys() & {"forward", "_old_forward", "_replicate_for_data_parallel"}:
        attributes[name] = rebound(attributes[name])
    attributes["_deltarelay_forwards"] = tuple(tuple(map(rebound, pair)) for pair in attributes["_deltarelay_forwards"])
    return replica


@contextmanager
def wrapped(module: nn.Module, wrapper: Forward) -> Iterator[None]:
    """Meanwhile the forward is `wrapper(stock, ...)`. It runs within the module's hooks, such as FSDP's.

    A compiler sees the same function in every call, and so compiles only once. Of nested uses, only the innermost
    module may be called.
    """
    attributes, name = vars(module), _forward_name(module)
    token = _WRAPPER.set(partial(wrapper, getattr(module, name)))
    before, attributes[name] = attributes.get(name), _innermost_wrapper
    try:
        yield
    finally:
        _WRAPPER.reset(token)
        attributes[name] = before
        if before is None:
            del attributes[name]


def _innermost_wrapper(x: Tensor) -> Any:
    return untraced(_call_wrapper, x)


def _call_wrapper(x: Tensor) -> Any:
    return _WRAPPER.get()(x)


def _forward_name(module: nn.Module) -> str:
    """accelerate wraps the forward, and keeps the inner one under another name."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"
