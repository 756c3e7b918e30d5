"""What sparse attention and n-gram embeddings share: one call in which all tokens meet, and their predecessors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._convolution import causal_conv1d
from ._documents import Documents
from ._slices import Mix, Project, Slice


def meet(mask: Documents | Slice, device: torch.device, project: Project, mix: Mix) -> tuple[Tensor, Any]:
    """The two results of `mix` on the tensors [1, T, ...] of `project`. A slice gets only its share of the first."""
    if not isinstance(mask, Documents):
        return mask.recur(project, mix), None
    output, other = mix(*project(), cu_seqlens=mask.boundaries_on(device), cp_context=mask.context)
    return output, other


def windows(x: Tensor, width: int, **where: Any) -> Tensor:
    """From [1, T, C], [1, T, width, C]: the tokens up to each one, with zeros before the start of its document.

    A convolution with one tap for each copy does that exactly, and reaches across the cuts between ranks.
    """
    taps = torch.eye(width, dtype=x.dtype, device=x.device).repeat_interleave(x.shape[2], 0)
    with torch.autocast(x.device.type, enabled=False):
        copies, _ = causal_conv1d(x.repeat(1, 1, width), taps, **where)
    return torch.unflatten(copies, 2, (width, -1))
