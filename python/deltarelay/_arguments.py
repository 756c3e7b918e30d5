"""What the arguments and results of several ops have in common."""

from __future__ import annotations

from typing import Any

from torch import Tensor

Results = tuple[Tensor, Tensor | None]  # The output and the final state.


def on_host(cu_seqlens: Any) -> Any:
    """Anything but a GPU tensor is left for the compiled module to judge."""
    return cu_seqlens.cpu() if isinstance(cu_seqlens, Tensor) and cu_seqlens.is_cuda else cu_seqlens
