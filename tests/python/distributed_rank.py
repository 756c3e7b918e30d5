"""One rank of test_distributed.py. Usage: distributed_rank.py DEVICE RANK RANKS RENDEZVOUS_FILE"""

import argparse
import os
import sys
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import attention_cases
import deltarelay
from cases import OPS, TOKEN_INPUTS, actual, assert_same_bits, assert_within_limits, expected, make_case
from deltarelay._cli import verify
from deltarelay._cli.workloads import REGIMES
from deltarelay._transport import DistributedTransport
from ranks import METHODS, joined
from soak import soak


def whole_results(case, context, group):
    """Gathers through torch.distributed alone, and checks the context's own gathering against that."""
    local = actual(case, context)
    everyone = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, {name: tensor.cpu() for name, tensor in local.items()}, group)
    whole = joined(everyone)
    assert torch.equal(context.gather(local["output"]).cpu(), whole["output"])
    assert torch.equal(context.share_states(local["final_state"]).cpu(), whole["final_state"])
    return whole


def check(case, group, configurations):
    boundaries = torch.tensor(case.boundaries, device=case.device)
    runs = {
        f"{case.rule} {case.regime} {name}": whole_results(
            case, deltarelay.build_cp_context(boundaries, group, **options), group
        )
        for name, options in configurations.items()
    }
    with suppress(pytest.xfail.Exception):
        assert_within_limits(case, runs, expected(case))


def even_degree():
    return 1 if dist.get_world_size() % 2 else 2


def check_attention(device):
    lengths, sizes = ([9, 1500, 0, 12], (128, 128)) if device == "cuda" else ([9, 140, 0, 12], (32, 16))
    case = attention_cases.make_case(device, lengths, heads=(4, 1), sizes=sizes, causal=True)
    runs = {}
    for method in ("allgather", "ring"):
        for options in ({}, {"layout": "zigzag"}, {"ulysses_degree": even_degree()}):
            boundaries = torch.tensor(case.query_boundaries)
            context = deltarelay.build_cp_context(boundaries, None, attention_method=method, **options)
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("error")
            runs[f"{method} {options}"] = attention_cases.whole(case, context)
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("default")
    attention_cases.assert_right(runs, attention_cases.expected(case), torch.bfloat16)


def check_that_the_host_never_waits(case):
    for options in [*METHODS.values(), {"layout": "zigzag", "ulysses_degree": even_degree()}]:
        context = deltarelay.build_cp_context(torch.tensor(case.boundaries), None, **options)
        torch.cuda.set_sync_debug_mode("error")
        actual(case, context)
        torch.cuda.set_sync_debug_mode("default")


def check_microbatches_and_checkpointing(case):
    context = deltarelay.build_cp_context(torch.tensor(case.boundaries), None, method="recursive_doubling")
    want = actual(
        replace(case, inputs={name: case.inputs[name] for name in TOKEN_INPUTS}, grad_final_state=None), context
    )
    shards = [{name: context.shard(case.inputs[name]).detach().requires_grad_() for name in TOKEN_INPUTS} for _ in "ab"]
    outputs = [
        OPS[case.rule](**shards[0], cp_context=context)[0],
        checkpoint(OPS[case.rule], use_reentrant=False, **shards[1], cp_context=context)[0],
    ]
    for leaves, output in zip(shards, outputs, strict=True):
        output.backward(context.shard(case.grad_output))
        assert_same_bits(want, {f"d{name}": leaf.grad for name, leaf in leaves.items()})


def check_verify(device):
    """It passes, and fails once messages are lost."""
    parser = argparse.ArgumentParser()
    verify.add_arguments(parser)
    small = parser.parse_args(["--documents", "5", "40", "--heads", "2", "--head-dim", "16", "--dtype", "float32"])
    assert verify.compare(parser.parse_args([]) if device == "cuda" else small, torch.device(device)) == 0

    def lose(transport, sends, receives):
        for _, tensor in receives:
            tensor.zero_()

    with mock.patch.object(DistributedTransport, "exchange", lose):
        assert verify.compare(small, torch.device(device)) == 1


def check_the_callers_own_messages(rank):
    """A receive of a state's size is pending while the ranks pass a state."""
    group = dist.new_group([0, 1], backend="gloo")
    if rank > 1:
        return
    case = make_case("cpu", "gdn", [40], heads=(1, 1), sizes=(16, 16), dtype="float32")
    own = torch.full((16, 16), float(rank))
    pending = dist.irecv(own, 0, group) if rank == 1 else None
    check(case, group, {"p2p": METHODS["p2p"]})
    (pending or dist.isend(own, 1, group)).wait()
    assert not own.any()


def check_that_no_rank_hangs(rank):
    """Rank 1 first passes a bad tensor, and then dies."""
    group = dist.new_group(backend="gloo", timeout=timedelta(seconds=60))
    context = deltarelay.build_cp_context(torch.tensor([0, 16]), group)
    x, weight = context.shard(torch.ones(1, 16, 8)), torch.ones(8, 4)
    with pytest.raises(ValueError if rank == 1 else RuntimeError, match=r"weight must|an error on rank 1"):
        deltarelay.causal_conv1d(x, weight.T if rank == 1 else weight, cp_context=context)
    with suppress(RuntimeError):  # Rank 1 may be gone before another has left the barrier.
        dist.barrier(group)
    if rank != 1:
        with pytest.raises(RuntimeError):
            deltarelay.causal_conv1d(x, weight, cp_context=context)
    sys.stdout.flush()
    os._exit(0)


def main(device, rank, ranks, rendezvous):
    torch.set_num_threads(1)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{rendezvous}", timedelta(seconds=120), ranks, rank)
    sizes = (128, 128) if device == "cuda" else (48, 32)
    for rule in ("gdn", "kda"):
        for regime in REGIMES:
            case = make_case(device, rule, [9, 140, 11], regime, heads=(2, 2), sizes=sizes)
            check(case, None, METHODS if regime == "persistent" else {"auto": {}})
    case = make_case(device, "kda", [9, 60, 11], heads=(2, 2), sizes=(48, 32), dtype="float32")
    empty_rank = {"an empty rank": {"method": "p2p", "shard_sizes": [0] + [30] * (ranks - 2) + [140 - 30 * ranks]}}
    check(case, None, empty_rank)
    if device == "cuda" and ranks > 2:  # This group's first transfer on the GPU leaves a rank out.
        check(case, dist.new_group(backend="cpu:gloo,cuda:nccl"), empty_rank)

    # On a GPU, Gloo's messages go through the host.
    members = [1, ranks - 1] if ranks > 2 else [0, 1]
    group = dist.new_group(members, backend="gloo")
    if rank in members:
        check(case, group, METHODS)
    if device == "cuda":
        check_that_the_host_never_waits(case)
    with pytest.raises(ValueError, match="cu_seqlens must be the same on every rank"):
        deltarelay.build_cp_context(torch.tensor([0, 8 + rank]), dist.group.WORLD)
    check_microbatches_and_checkpointing(case)
    check_attention(device)
    check_verify(device)
    check_the_callers_own_messages(rank)
    soak(device, steps=20)
    check_that_no_rank_hangs(rank)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
