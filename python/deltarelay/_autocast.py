"""Under autocast the tokens' vectors take its type, as a matrix product's operands do. Gates and states keep theirs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._arguments import may_copy

is_autocasting = torch._C._is_any_autocast_enabled


def autocast(tensor: Any, token_dims: int = 2) -> Any:
    """Anything that autocast does not cover is left for the compiled module to judge."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return tensor
    device = tensor.device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return tensor
    dtype = torch.get_autocast_dtype(device)
    return tensor.to(dtype) if tensor.dtype != dtype and may_copy(tensor, token_dims) else tensor
