"""Tensors that have no memory of their own. The compiled module comes here when it doubts a tensor's address."""

from __future__ import annotations

import torch
from torch import Tensor

_TRANSFORMS = {
    "BatchedTensor": torch._C._functorch.is_batchedtensor,
    "GradTrackingTensor": torch._C._functorch.is_gradtrackingtensor,
    "FunctionalTensor": torch._is_functional_tensor,
    "legacy BatchedTensor": torch._C._functorch.is_legacy_batchedtensor,
}


def with_memory(tensor: Tensor, op: str, name: str) -> Tensor:
    """The tensor that holds the values, once a collective that writes them is complete."""
    if hasattr(tensor, "trigger_wait"):  # An AsyncCollectiveTensor.
        return with_memory(tensor.trigger_wait(), op, name)
    refuse_transformed(tensor, op, name)
    kind = type(tensor)
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ and not _has_address(tensor):
        way = "its to_local() or full_tensor()" if hasattr(tensor, "to_local") else "the plain tensor that it wraps"
        raise TypeError(f"{op}: {name} must have memory of its own, got a {kind.__name__}; pass {way}")
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.numel() == 0:
        return tensor
    if not _has_address(tensor):
        raise ValueError(
            f"{op}: {name} must have memory of its own, got a {kind.__name__} whose storage is freed or was never"
            " allocated; under FSDP, make the call while the parameters are unsharded"
        )
    wait_if_pending(tensor)
    return tensor


def wait_if_pending(tensor: Tensor) -> None:
    """For a plain tensor that a collective still writes. A wrapper waits by itself when PyTorch reads it."""
    if torch._C._distributed_c10d._get_work_registry_size() > 0 and _has_address(tensor):
        torch.ops._c10d_functional.wait_tensor(tensor.detach())


def refuse_transformed(tensor: Tensor, op: str, name: str) -> None:
    for kind, wraps in _TRANSFORMS.items():
        if wraps(tensor):
            raise TypeError(
                f"{op}: {name} must have memory of its own, got a {kind}; make the call outside torch.func's"
                " transforms, with a batch dimension for vmap and torch.autograd.grad for gradients"
            )


def is_freed(tensor: Tensor) -> bool:
    """As FSDP leaves a parameter. PyTorch's own kernels would crash on it."""
    return torch._C._has_storage(tensor) and tensor.untyped_storage().nbytes() == 0 and tensor.numel() > 0


def _has_address(tensor: Tensor) -> bool:
    try:
        return tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:  # How PyTorch answers for most wrappers.
        return False
