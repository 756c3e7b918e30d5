"""Makes accelerate treat the ranks of a context-parallel group as one replica: for its batches, and for its metrics."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader

from ._whole_calls import OP


def group_ranks(accelerator: Any, size: int) -> dist.ProcessGroup:
    """Consecutive ranks form the groups. Returns this rank's."""
    _check(accelerator, size)
    shape = accelerator.num_processes // size, size
    mesh = init_device_mesh(accelerator.device.type, shape, mesh_dim_names=("dp_replicate", "cp"))
    accelerator.dataloader_config.dispatch_batches = False

    replica = copy.copy(accelerator)
    replica._prepare_device_mesh = lambda: mesh
    replica.gather = partial(_of_first_ranks, accelerator.gather, shape)
    accelerator.prepare_data_loader = partial(_prepare_loader, replica, mesh.get_local_rank("dp_replicate"))
    accelerator.gather_for_metrics = partial(_gather_for_metrics, replica, mesh.get_local_rank("cp") == 0)
    return mesh.get_group("cp")


def _check(accelerator: Any, size: int) -> None:
    if accelerator.num_processes % size:
        raise ValueError(f"{OP}: cp_size must divide the {accelerator.num_processes} processes, got {size}")
    if accelerator.distributed_type in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
        raise ValueError(f"{OP}: data parallelism must be DDP or FSDP, got {accelerator.distributed_type.value}")
    if (others := accelerator.parallelism_config) is not None and others.non_data_parallel_size > 1:
        raise ValueError(f"{OP}: parallelism_config must be data-parallel only, got {others}")
    if accelerator.dataloader_config.dispatch_batches:
        raise ValueError(f"{OP}: dispatch_batches must be off, since it cuts a batch for every rank, got True")


def _prepare_loader(replica: Any, index: int, loader: DataLoader[Any], *given: Any, **options: Any) -> Any:
    """A group's workers get one seed, so that a collator which draws gives its ranks the same batch."""
    if isinstance(loader.worker_init_fn, partial) and "rank" in loader.worker_init_fn.keywords:
        loader.worker_init_fn = partial(loader.worker_init_fn, rank=index)
    return replica.prepare_data_loader(loader, *given, **options)


def _of_first_ranks(gather: Any, shape: tuple[int, int], data: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.unflatten(0, (*shape, -1))[:, 0].flatten(0, 1), gather(data))


def _gather_for_metrics(replica: Any, is_first: bool, input_data: Any, use_gather_object: bool = False) -> Any:
    if use_gather_object or not all(isinstance(each, Tensor) for each in tree_leaves(input_data)):
        return replica.gather_for_metrics(input_data if is_first else [], use_gather_object=True)
    return replica.gather_for_metrics(input_data)
