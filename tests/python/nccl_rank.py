"""One of two ranks over NCCL, for test_distributed.py. Usage: nccl_rank.py CHECK RANK RANKS RENDEZVOUS_FILE"""

import os
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import deltarelay
from deltarelay._cli.workloads import Shape, make_inputs

SECOND = 2_000_000_000  # In cycles, roughly.


def recurrence(group=None, tokens=256, heads=2, **options):
    context = deltarelay.build_cp_context(torch.tensor([0, 2 * tokens]), group, **options)
    inputs = make_inputs(Shape("gdn", (tokens,), heads, heads), "typical", device="cuda")
    return lambda **changes: deltarelay.chunk_gated_delta_rule(*inputs, cp_context=context, **changes)[0]


def disagreement(rank):
    call = recurrence()
    want = call()
    torch.cuda._sleep(4 * SECOND)
    awake = torch.cuda.current_stream().record_event()
    outputs = call(scale=0.1 + rank), call()
    assert not awake.query(), "the host has waited"
    assert outputs[0].isnan().all()
    assert torch.equal(outputs[1], want)
    with pytest.raises(RuntimeError, match="an earlier chunk_gated_delta_rule gave NaN: scale must be the same"):
        call()
    assert torch.equal(call(), want)


def running_ahead(_):
    call = recurrence(tokens=8192, heads=16, ulysses_degree=2)
    for _ in range(3):
        want = call()
        torch.cuda.synchronize()
    in_step = torch.cuda.memory_reserved()
    torch.cuda._sleep(SECOND)
    for _ in range(12):
        got = call()
    print(f"MiB reserved: {in_step >> 20} in step, {torch.cuda.memory_reserved() >> 20} ahead")
    assert torch.cuda.memory_reserved() <= 2 * in_step
    assert torch.equal(got, want)


def own_messages(rank):
    """A receive of a state's size is pending while the ranks pass a state."""
    call, own = recurrence(method="p2p"), torch.full((2, 128, 128), float(rank), device="cuda")
    want = call()
    (dist.isend if rank == 0 else dist.irecv)(own.clone(), 1 - rank).wait()  # The host waits while the pair connects.
    torch.cuda.synchronize()
    pending = dist.irecv(own, 0) if rank == 1 else None
    got = call()
    (pending or dist.isend(own, 1)).wait()
    assert torch.equal(got, want)
    assert not own.any()


def death(rank):
    """PyTorch's watchdog ends the process, unless the call raises first."""
    call = recurrence(dist.new_group(timeout=timedelta(seconds=15)))
    call()
    torch.cuda.synchronize()
    time.sleep(2 - rank)
    if rank == 1:
        os._exit(0)
    print("rank 1 is gone", flush=True)
    call()
    torch.cuda.synchronize()
    time.sleep(60)


if __name__ == "__main__":
    check, rank, ranks, rendezvous = sys.argv[1:]
    dist.init_process_group("nccl", f"file://{rendezvous}", timedelta(seconds=120), int(ranks), int(rank))
    globals()[check](int(rank))
    dist.destroy_process_group()
