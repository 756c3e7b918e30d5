"""Replaces a module object's forward: until it is restored, or for the length of one call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor, nn

from .._tracing import untraced

Forward = Callable[..., Any]

_WRAPPER: ContextVar[Forward] = ContextVar("deltarelay.hf.wrapped")


def replace_forward(module: nn.Module, forward: Forward) -> None:
    attributes, name = vars(module), _forward_name(module)
    attributes["_deltarelay_forward"], attributes[name] = (attributes.get(name), forward), forward


def wrap_forward(module: nn.Module, wrapper: Forward, *leading: Any) -> None:
    """The forward becomes `wrapper(stock, names of its parameters, *leading, ...)`, and keeps its signature."""
    stock = getattr(module, _forward_name(module))
    names = tuple(inspect.signature(type(module).forward).parameters)[1:]
    replace_forward(module, update_wrapper(partial(wrapper, stock, names, *leading), stock, updated=()))


def restore_forward(module: nn.Module, unless_replaced: bool) -> None:
    attributes, name = vars(module), _forward_name(module)
    stock, ours = attributes.pop("_deltarelay_forward", (None, None))
    if ours is None or (unless_replaced and attributes.get(name) is not ours):
        return
    attributes[name] = stock or type(module).forward.__get__(module)
    if name == "forward" and attributes[name] == type(module).forward.__get__(module):
        del attributes[name]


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
