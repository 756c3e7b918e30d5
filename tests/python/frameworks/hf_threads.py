"""Runs models on several ranks that are threads of this process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from deltarelay import hf
from deltarelay._context import context_over
from ranks import on_threads


@pytest.fixture
def threads(monkeypatch):
    """Returns `run(ranks, work)`, which calls `work(group, rank)` on threads, with stand-ins for process groups."""

    def build_cp_context(cu_seqlens, group, **options):
        return context_over(group.communicator, cu_seqlens, **options)

    def all_gather_object(shards, own, group):
        """Building a context makes the ranks wait for each other."""
        group.board[group.communicator.rank] = own
        build_cp_context(torch.tensor([0, len(shards)]), group)
        shards[:] = group.board
        build_cp_context(torch.tensor([0, len(shards)]), group)

    def all_reduce(x, group):
        all_gather_object(parts := list(group.board), x.clone(), group)
        x.copy_(sum(parts))

    for module in (hf._row, hf._decoder):
        monkeypatch.setattr(module, "build_cp_context", build_cp_context)
    monkeypatch.setattr(dist, "get_world_size", lambda group: len(group.board))
    monkeypatch.setattr(dist, "all_gather_object", all_gather_object)
    monkeypatch.setattr(dist, "all_reduce", all_reduce)

    def run(ranks, work):
        board = [None] * ranks
        return on_threads(
            ranks, lambda each: work(mock.Mock(dist.ProcessGroup, communicator=each, board=board), each.rank)
        )

    return run


def summed(results):
    return {name: x if name == "logits" else sum(each[name] for each in results) for name, x in results[0].items()}
