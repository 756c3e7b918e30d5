"""Makes accelerate treat the ranks of a context-parallel group as one replica: for its batches, counts and metrics."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader

from ._whole_calls import OP

if TYPE_CHECKING:
    from accelerate import Accelerator
else:
    Accelerator = object


def group_ranks(accelerator: Any, size: int) -> dist.ProcessGroup:
    """Consecutive ranks form the groups. Returns this rank's."""
    if accelerator.num_processes % size:
        raise ValueError(f"{OP}: cp_size must divide the {accelerator.num_processes} processes, got {size}")
    if accelerator.distributed_type in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
        raise ValueError(f"{OP}: data parallelism must be DDP or FSDP, got {accelerator.distributed_type.value}")
    if (others := accelerator.parallelism_config) is not None and others.non_data_parallel_size > 1:
        raise ValueError(f"{OP}: parallelism_config must be data-parallel only, got {others}")
    if accelerator.dataloader_config.dispatch_batches:
        raise ValueError(f"{OP}: dispatch_batches must be off, since it cuts a batch for every rank, got True")
    accelerator.dataloader_config.dispatch_batches = False
    accelerator.__class__ = type("Accelerator", (_OfReplicas, type(accelerator)), {"cp_size": size})
    group: dist.ProcessGroup = dist.new_subgroups(size)[0]
    return group


class _OfReplicas(Accelerator):  # type: ignore[misc]
    """Its collectives count each group once."""

    cp_size: int
    _counted_as_one = 1

    @contextmanager
    def counting_replicas(self) -> Iterator[None]:
        """Meanwhile the processes are the groups too. Checkpoints need the true ranks."""
        before, self._counted_as_one = self._counted_as_one, self.cp_size
        try:
            yield
        finally:
            self._counted_as_one = before

    @property
    def num_processes(self) -> int:
        return int(self.state.num_processes) // self._counted_as_one

    @property
    def process_index(self) -> int:
        return int(self.state.process_index) // self._counted_as_one

    def prepare_data_loader(self, loader: DataLoader[Any], *given: Any, **options: Any) -> Any:
        """A group's workers get one seed, so that a collator which draws gives its ranks the same batch."""
        with self.counting_replicas():
            if isinstance(loader.worker_init_fn, partial) and "rank" in loader.worker_init_fn.keywords:
                loader.worker_init_fn = partial(loader.worker_init_fn, rank=self.process_index)
            return super().prepare_data_loader(loader, *given, **options)

    def _prepare_device_mesh(self) -> None:
        """A data loader would count the replicas by it."""

    def gather(self, tensor: Any) -> Any:
        shape = self.state.num_processes // self.cp_size, self.cp_size, -1
        return tree_map_only(Tensor, lambda x: x.unflatten(0, shape)[:, 0].flatten(0, 1), super().gather(tensor))

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if use_gather_object or not all(isinstance(each, Tensor) for each in tree_leaves(input_data)):
            return super().gather_for_metrics([] if self.state.process_index % self.cp_size else input_data, True)
        return super().gather_for_metrics(input_data)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def once(x: Tensor) -> Tensor:
            return x / self.cp_size if x.is_floating_point() else x // self.cp_size

        reduced = super().reduce(tensor, reduction, scale)
        return tree_map_only(Tensor, once, reduced) if reduction == "sum" else reduced
