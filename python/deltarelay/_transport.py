"""Moves the library's messages with torch.distributed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol
from weakref import WeakSet, finalize

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

Messages = list[tuple[int, Tensor]]  # The peer's rank within the group, and flat uint8 memory.

_CONNECTED_GROUPS: WeakSet[object] = WeakSet()
_TAG = 0x64726C79  # Keeps the caller's own messages on a Gloo group apart from these. NCCL ignores it.


class Transport(Protocol):
    """The Python side of the C++ `Communicator`. On a GPU, transfers are ordered with the current stream."""

    rank: int
    size: int

    def all_gather(self, gathered: Tensor, contribution: Tensor) -> None: ...

    def exchange(self, sends: Messages, receives: Messages) -> Callable[[], None] | None:
        """Starts the transfers. Returns the function that completes them, or None if they are complete."""


class DistributedTransport:
    """With NCCL the host never waits. A message that the group's back end cannot reach is staged where it can."""

    def __init__(self, group: dist.ProcessGroup | None, gpu: torch.device | None) -> None:
        if not dist.is_initialized():
            raise ValueError("build_cp_context: group needs torch.distributed.init_process_group, got no such call")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"build_cp_context: group must be a process group that holds this rank, got {group!r}")
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        self._group = group
        self._gpu = gpu
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self.reaches_gpus = self._backends.get("cuda", "gloo") != "gloo"
        if self.reaches_gpus and "cpu" in self._backends:
            self._connect_gpus(group or dist.group.WORLD)

    def _connect_gpus(self, group: object) -> None:
        """NCCL's first operation needs every rank, and a later transfer may leave some out.

        A group with both back ends builds its contexts on the host, so once its ranks use GPUs they meet there too.
        """
        if group in _CONNECTED_GROUPS:
            return
        uses_gpu = torch.tensor(int(torch.cuda.is_initialized()), device="cpu")
        dist.all_reduce(uses_gpu, dist.ReduceOp.MIN, self._group)
        if uses_gpu:
            dist.all_reduce(torch.zeros(1, device=self._gpu or "cuda"), group=self._group)
            _CONNECTED_GROUPS.add(group)

    def _staged(self, tensor: Tensor, copy: bool) -> Tensor:
        if tensor.is_cuda:
            reachable, device = self.reaches_gpus, torch.device("cpu")
        else:
            reachable, device = "cpu" in self._backends, self._gpu or torch.device("cuda")
        if reachable:
            return tensor
        return tensor.to(device) if copy else torch.empty_like(tensor, device=device)

    def all_gather(self, gathered: Tensor, contribution: Tensor) -> None:
        staged = self._staged(gathered, copy=False)
        dist.all_gather_into_tensor(staged, self._staged(contribution, copy=True), self._group)
        if staged is not gathered:
            gathered.copy_(staged)

    def exchange(self, sends: Messages, receives: Messages) -> Callable[[], None]:
        incoming = [(peer, self._staged(tensor, copy=False)) for peer, tensor in receives]
        outgoing = [(peer, self._staged(tensor, copy=True)) for peer, tensor in sends]
        operations = [
            dist.P2POp(operation, _unrecorded(tensor), group=self._group, tag=_TAG, group_peer=peer)
            for operation, messages in ((dist.irecv, incoming), (dist.isend, outgoing))
            for peer, tensor in messages
        ]
        # NCCL's own stream waits for the current one here, and the current one for NCCL's in `wait`.
        works = dist.batch_isend_irecv(operations)

        def wait() -> None:
            for work in works:
                work.wait()

        def finish() -> None:
            waited.detach()
            wait()
            operations.clear()  # They kept the staged messages alive.
            for (_, tensor), (_, staged) in zip(receives, incoming, strict=True):
                if staged is not tensor:
                    tensor.copy_(staged)

        # If the call fails before `finish`, its memory is freed, and the stream must not reuse that too early.
        waited = finalize(finish, wait if operations[0].tensor.is_cuda else works.clear)
        return finish


def _unrecorded(message: Tensor) -> Tensor:
    """The same memory, which PyTorch's own allocator does not know. The one of CUDA refuses such memory.

    NCCL's stream would be recorded on the whole workspace, and a host that runs ahead of the device would need a new
    one for every call. The current stream waits for the transfers, so it may reuse the workspace at once.
    """
    if message.is_cuda and torch.cuda.get_allocator_backend() == "native":
        return from_dlpack(to_dlpack(message))
    return message
