"""What the arguments and results of several ops have in common."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._memory import is_freed, wait_if_pending

Results = tuple[Tensor, Tensor | None]  # The output and the final state.


def may_copy(x: Tensor, token_dims: int = 0) -> bool:
    """False where the compiled module is going to refuse x: it is freed, or its leading dimensions are too long.

    Otherwise x is ready to be read.
    """
    if torch.compiler.is_compiling():
        return True
    wait_if_pending(x)
    return not (is_freed(x) or math.prod(x.shape[:token_dims]) > _native.most_tokens)


def widened(state: Any) -> Any:
    """A 16-bit initial state as float32. Anything else is left for the compiled module to judge."""
    is_narrow = isinstance(state, Tensor) and state.dtype in (torch.bfloat16, torch.float16)
    return state.float() if is_narrow and may_copy(state) else state


def on_host(cu_seqlens: Any) -> Any:
    """Anything but a GPU tensor is left for the compiled module to judge."""
    on_gpu = isinstance(cu_seqlens, Tensor) and cu_seqlens.is_cuda
    return cu_seqlens.cpu() if on_gpu and may_copy(cu_seqlens) else cu_seqlens
