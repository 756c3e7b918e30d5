"""Replaces a module object's forward: until it is restored, or for the length of one call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

from torch import nn

Forward = Callable[..., Any]


def replace_forward(module: nn.Module, forward: Forward) -> None:
    attributes, name = vars(module), _forward_name(module)
    attributes["_deltarelay_forward"], attributes[name] = (attributes.get(name), forward), forward


def wrap_forward(module: nn.Module, wrapper: Forward, *leading: Any) -> None:
    """The forward becomes `wrapper(stock, names of its parameters, *leading, ...)`, and keeps its signature."""
    stock = getattr(module, _forward_name(module))
    names = tuple(inspect.signature(type(module).forward).parameters)[1:]
    replace_forward(module, update_wrapper(partial(wrapper, stock, names, *leading), stock, updated=()))


def restore_forward(module: nn.Module) -> None:
    """A forward that another package has put in the place of ours stays."""
    attributes, name = vars(module), _forward_name(module)
    stock, ours = attributes.pop("_deltarelay_forward", (None, None))
    if ours is None or attributes.get(name) is not ours:
        return
    attributes[name] = stock or type(module).forward.__get__(module)
    if name == "forward" and attributes[name] == type(module).forward.__get__(module):
        del attributes[name]


@contextmanager
def wrapped(module: nn.Module, wrapper: Forward) -> Iterator[None]:
    """Meanwhile the forward is `wrapper(stock, ...)`. It runs within the module's hooks, such as FSDP's."""
    attributes, name = vars(module), _forward_name(module)
    before, attributes[name] = attributes.get(name), partial(wrapper, getattr(module, name))
    try:
        yield
    finally:
        attributes[name] = before
        if before is None:
            del attributes[name]


def _forward_name(module: nn.Module) -> str:
    """accelerate wraps the forward, and keeps the inner one under another name."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"
