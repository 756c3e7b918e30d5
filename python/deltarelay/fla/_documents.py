"""Where a call's documents lie: between boundaries, or in a context."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from .._context import Context
from ._context import FLACPContext

Result = TypeVar("Result")
AnyContext = FLACPContext | Context
Boundaries = Tensor | AnyContext  # FLA's layers hand on `cu_seqlens` and no `cp_context`, so a context may stand there.


class Documents(NamedTuple):
    cu_seqlens: Tensor | None = None
    cu_seqlens_cpu: Tensor | None = None
    cp_context: Context | None = None

    def keywords(self) -> dict[str, Any]:
        return {"cu_seqlens": self.cu_seqlens, "cu_seqlens_cpu": self.cu_seqlens_cpu, "cp_context": self.cp_context}

    def guard(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """`function(*arguments)`, whose failure on one rank reaches the others."""
        return function(*arguments) if self.cp_context is None else self.cp_context.guard(function, *arguments)

    def check_states(self, op: str, initial_state: object, output_final_state: object) -> None:
        if self.cp_context is not None and initial_state is not None:
            raise ValueError(f"{op}: initial_state must be None under a context, got {type(initial_state).__name__}")
        if self.cp_context is not None and output_final_state:
            raise ValueError(f"{op}: output_final_state (a model's use_cache) must be False under a context, got True")


def documents_of(
    op: str, cu_seqlens: Boundaries | None, cu_seqlens_cpu: Tensor | None = None, cp_context: AnyContext | None = None
) -> Documents:
    if cp_context is None:
        if not isinstance(cu_seqlens, (FLACPContext, Context)):
            return Documents(cu_seqlens, None if cu_seqlens is None else cu_seqlens_cpu)
        cp_context = cu_seqlens
    if not isinstance(cp_context, (FLACPContext, Context)):
        raise TypeError(
            f"{op}: cp_context must come from deltarelay.fla.build_cp_context, or from FLA's after enable(),"
            f" got a {type(cp_context).__module__}.{type(cp_context).__name__}"
        )
    return Documents(cp_context=cp_context.context if isinstance(cp_context, FLACPContext) else cp_context)
