"""Under `check_calls`, a failure on one rank takes the place of its next comparison, so that the others raise too."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import _StopRecomputationError

from ._split import Owner, Split
from ._tracing import without_none

Result = TypeVar("Result")


class _Failures(threading.local):
    """Calls nest, as a backward may recompute forwards. A failure must be told once, however many it passes."""

    told = 0


_FAILURES = _Failures()


def collective(split: Split, native: Callable[..., Result], tensors: Any, options: Any, *others: Any) -> Result:
    """`native(tensors, options, the library's context, *others)`. Once it has compared the call, the others know."""
    if split.documents is None:
        return native(tensors, options, None, *others)
    owner = split.owner()
    compared_calls = owner.native.compared_calls
    try:
        owner.warn_of_another_cut()
        if split.forward_place is not None:
            owner.native.name_forward(split.forward_place)
        return native(tensors, options, owner.native, *others)
    except Exception:
        if owner.native.compared_calls == compared_calls:
            _refuse(owner)
        _FAILURES.told += 1
        raise


def as_operator(native: Callable[..., tuple[Tensor | None, ...]]) -> Callable[..., tuple[Tensor, ...]]:
    """The implementation of an operator that is one `collective`."""

    def run(tensors: Any, options: Any, split: Split, *others: Any) -> tuple[Tensor, ...]:
        return without_none(collective(split, native, tensors, options, *others), tensors[0])

    return run


def together(owner: Owner | None, call: Callable[..., Result], *arguments: Any) -> Result:
    """`call(*arguments)`, for all that surrounds a `collective`: checks, casts, and saving and unpacking tensors."""
    if owner is None:
        return call(*arguments)
    told = _FAILURES.told
    try:
        return call(*arguments)
    except _StopRecomputationError:  # A checkpoint has all that it needs.
        raise
    except Exception:
        if _FAILURES.told == told:
            _refuse(owner)
            _FAILURES.told += 1
        raise


def _refuse(owner: Owner) -> None:
    with _disable_current_modes():
        owner.native.refuse_call()
