"""An operator takes flat arguments, and the package keeps them in named tuples. The tuples define both forms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_type_hints

from torch import SymInt, Tensor

Structs = Sequence[type[NamedTuple]]

_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    bool | None: "bool?",
    float: "float",
    float | None: "float?",
    int: "int",
    int | None: "int?",
    int | SymInt: "SymInt",
    int | SymInt | None: "SymInt?",
}


def schema(structs: Structs, written: Sequence[str] = ()) -> list[str]:
    """The declarations of all the fields, in order. The operator overwrites the optional tensors `written`."""
    return [
        f"{f'Tensor({name}!)?' if name in written else _TYPES[hint]} {name}"
        for struct in structs
        for name, hint in get_type_hints(struct).items()
    ]


def grouped(structs: Structs, arguments: Sequence[Any]) -> list[Any]:
    """Each of `structs`, made from the leading arguments, and then the other arguments."""
    groups, begin = [], 0
    for struct in structs:
        end = begin + len(struct._fields)
        groups.append(struct._make(arguments[begin:end]))
        begin = end
    return [*groups, *arguments[begin:]]


def flat(structs: Structs, function: Callable[..., Any]) -> Callable[..., Any]:
    """From a function of grouped arguments, one of flat ones."""
    return lambda *arguments: function(*grouped(structs, arguments))
