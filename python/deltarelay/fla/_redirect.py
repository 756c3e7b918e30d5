"""Changes what a function object does.

Frameworks hold FLA's functions in their own modules, closures and layers, where no new binding of a name reaches.
FLA's registry of back ends covers only some of the functions, and an environment variable turns it off.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor

# New code must have as many free variables as the function has cells, so it names them where it never gets to.
_FORWARDER = """
def enclosing({cells}):
    def forward(*args, _deltarelay_target, **kwargs):
        return _deltarelay_target(*args, **kwargs)
        [{cells}]
    return forward
"""


def redirect(undo: ExitStack, function: FunctionType, target: Callable[..., Any]) -> None:
    """`function` calls `target` until `undo` closes. It keeps its signature, which callers inspect."""
    assign(undo, vars(function), "__signature__", inspect.signature(function))
    changes = {
        "__code__": _forwarder(len(function.__code__.co_freevars)),
        "__defaults__": None,
        "__kwdefaults__": {"_deltarelay_target": target},
    }
    for name, value in changes.items():
        undo.callback(setattr, function, name, getattr(function, name))
        setattr(function, name, value)


def redirect_on_cpu(undo: ExitStack, function: FunctionType, target: Callable[..., Any]) -> None:
    """The same for calls whose first tensor is on the CPU."""
    stock = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    stock.__kwdefaults__ = function.__kwdefaults__

    def by_device(*args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        return (target if tensors and tensors[0].is_cpu else stock)(*args, **kwargs)

    redirect(undo, function, by_device)


def assign(undo: ExitStack, namespace: dict[str, Any], name: str, value: object) -> None:
    """Adds a name until `undo` closes, unless it is there."""
    if name not in namespace:
        namespace[name] = value
        undo.callback(namespace.pop, name, None)


def _forwarder(cells: int) -> CodeType:
    namespace: dict[str, Any] = {}
    source = _FORWARDER.format(cells=", ".join(f"cell{index}" for index in range(cells)))
    exec(compile(source, "<deltarelay.fla>", "exec"), namespace)
    code: CodeType = namespace["enclosing"](*range(cells)).__code__
    return code
