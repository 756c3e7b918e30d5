"""Lets activation checkpointing keep attention's results, which are small beside the time that they take."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import create_selective_checkpoint_contexts

Result = tuple[Tensor, Tensor, Tensor]


class _Pass(AbstractContextManager[None]):
    """One way through a checkpointed function. Both ways share `kept`: each call's result, and its output's version."""

    def __init__(self, kept: list[tuple[Result, int]], records: bool) -> None:
        self._kept, self._records = kept, records

    def __enter__(self) -> None:
        self._calls, self._backward = 0, torch._C._current_graph_task_id()
        self._token = _CURRENT.set(self)

    def __exit__(self, *_: Any) -> None:
        _CURRENT.reset(self._token)

    def result(self, rows: torch.Size, compute: Callable[[], Result]) -> Result:
        if self._backward != torch._C._current_graph_task_id():  # A backward within the function made this call.
            return compute()
        if self._records:
            result = compute()
            self._kept.append((_detached(result), result[0]._version))
            return result
        if self._calls == len(self._kept) or self._kept[self._calls][0][0].shape[: len(rows)] != rows:
            raise RuntimeError("keep_attention: the function must repeat its calls of attention, got another one")
        result, version = self._kept[self._calls]
        if result[0]._version != version:
            raise RuntimeError("keep_attention: attention's output must stay as it is, got one changed in place")
        self._calls += 1
        return _detached(result)


_CURRENT: ContextVar[_Pass | None] = ContextVar("deltarelay.keep_attention", default=None)


def keep_attention() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """A `context_fn` for `torch.utils.checkpoint.checkpoint` with `use_reentrant=False`.

    Each `varlen_attention`, `sparse_attention` and `select_keys` in the function then keeps its results. When the
    function runs again it gets those, so it computes nothing and sends nothing.
    """
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:  # The checkpoint is compiled.
        ops = torch.ops.deltarelay
        saved = [ops.attention.default, ops.sparse_attention.default, ops.select_keys.default]
        contexts: tuple[Any, Any] = create_selective_checkpoint_contexts(saved)
        return contexts
    kept: list[tuple[Result, int]] = []
    return _Pass(kept, records=True), _Pass(kept, records=False)


def kept_or(q: Any, compute: Callable[[], Result], copy: bool, dims: int = 2) -> Result:
    """The first result shares `dims` leading sizes with q. With `copy`, the caller may overwrite what it gets."""
    current = _CURRENT.get()
    if current is None or not isinstance(q, Tensor):
        return compute()
    output, row_max, row_sum = current.result(q.shape[:dims], compute)
    return (output.clone(), row_max.clone(), row_sum.clone()) if copy else (output, row_max, row_sum)


def _detached(result: Result) -> Result:
    output, row_max, row_sum = result
    return output.detach(), row_max.detach(), row_sum.detach()
