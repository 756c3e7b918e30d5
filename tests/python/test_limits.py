"""Every op works at the stated limits, and refuses what lies past them. Long tensors here repeat one element."""

import re

import pytest
import torch
from torch.overrides import TorchFunctionMode

import deltarelay
from calls import DIMS, OPS, RECURRENCES, actual, assert_right, expected, make_call
from deltarelay import _native
from deltarelay._context import context_over
from entries import ENTRIES, forward, make_tensors
from ranks import on_threads

TOKENS, DOCUMENTS, HEADS, RANKS = 1_000_000_000, 50_000_000, 65_536, 16_384
WITH_HEADS = [*RECURRENCES, "attention-training"]


def smallest(device, op):
    return make_call(device, op, [1], heads=(1, 1), sizes=(1, 1), states=False)


def stretched(call, dim, size):
    def stretch(name, x):
        return x.expand([size if each == dim else -1 for each in range(x.dim())]) if DIMS.get(name) == 1 else x

    return call.with_tensors(stretch)


def refuses(message):
    return pytest.raises(ValueError, match=re.escape(message))


@pytest.mark.parametrize("op", OPS)
def test_too_many_tokens_or_documents(op):
    call = smallest("cpu", op)
    with refuses(f"must have at most {TOKENS} tokens, got {TOKENS + 1}"):
        actual(stretched(call, 1, TOKENS + 1))
    with refuses(f"must have at most {DOCUMENTS} documents, got {DOCUMENTS + 1}"):
        actual(call, cu_seqlens=torch.zeros(1, dtype=torch.int32).expand(DOCUMENTS + 2))


class NoAllocation(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        assert function is not torch.Tensor.new_empty
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("entry", [each for each in ENTRIES if each not in ("norm", "shard", "gather", "share_states")])
def test_a_limit_is_checked_before_any_allocation(device, entry, autocast):
    tensors = make_tensors(entry, device)
    for name, x in tensors.items():
        if 6 in x.shape:
            tensors[name] = x.narrow(x.shape.index(6), 0, 1).expand([2**40 if size == 6 else size for size in x.shape])
    options = {"check_values": True, "gk": tensors["k"]} if entry == "decoding" else {}
    with torch.autocast(device, enabled=autocast), NoAllocation(), refuses(f"at most {TOKENS} tokens, got {2**40}"):
        forward(entry, tensors, **options)


@pytest.mark.parametrize("op", WITH_HEADS)
def test_too_many_heads_or_too_wide_a_head(device, op):
    call = smallest(device, op)
    with refuses(f"must have from 1 to {HEADS} heads, got {HEADS + 1}"):
        actual(stretched(call, 2, HEADS + 1))
    with refuses("must have a head size from 1 to 256, got 257"):
        actual(stretched(call, 3, 257))


@pytest.mark.parametrize("op", [op for op in WITH_HEADS if not op.startswith("gdn")])
def test_the_most_heads(device, op):
    call = make_call(device, op, [3], heads=(1, 1), sizes=(2, 2), dtype="float32", states=False)
    many = stretched(call, 2, HEADS)
    last_head = {name: x.narrow(1 + DIMS[name], HEADS - 1, 1) for name, x in actual(many).items()}
    assert_right(call, {"the last head": last_head}, expected(call))


@pytest.mark.parametrize("op", [op for op in OPS if op.startswith("convolution")])
def test_the_widest_convolution(device, op):
    call = make_call(device, op, [130, 5], sizes=(1, 4), dtype="float32", width=128)
    assert_right(call, {"width 128": actual(call)}, expected(call))
    with refuses("weight must have a width from 1 to 128, got 129"):
        actual(make_call(device, op, [1], width=129))


def test_too_large_a_batch_or_pool():
    def ones(*shape):
        return torch.ones(()).expand(shape)

    for x, message in (
        (ones(DOCUMENTS + 1, 0, 1), f"x must have at most {DOCUMENTS} rows"),
        (ones(2, TOKENS, 1), f"x must have at most {TOKENS} tokens in all rows, got {2 * TOKENS}"),
        (ones(1, 1, 2**24 + 1), f"x must have at most {2**24} channels"),
    ):
        with refuses(message):
            deltarelay.causal_conv1d(x, ones(x.shape[2], 4))
    pool = torch.empty(DOCUMENTS + 1, 1, 1)
    with refuses(f"the pool must have at most {DOCUMENTS} slots"):
        deltarelay.causal_conv1d_update(ones(1, 1), pool, weight=ones(1, 1), state_indices=torch.tensor([0]))


def test_too_many_states_to_share():
    with refuses(f"must have at most {DOCUMENTS} rows"):
        forward("share_states", {"final_state": torch.ones(()).expand(2**40, 4)})


def test_a_context_with_too_many_tokens_fails_on_every_rank():
    call = smallest("cpu", "gdn-training")

    def work(communicator):
        with refuses(f"cu_seqlens must have at most {TOKENS} tokens, got {TOKENS + 1}"):
            context_over(communicator, torch.tensor([0, TOKENS + 1]))
        with refuses(f"shard_sizes must have at most {TOKENS} tokens, got {TOKENS + 1}"):
            context_over(communicator, torch.tensor([0, 8]), shard_sizes=[TOKENS, 1])
        context = context_over(communicator, torch.tensor([0, TOKENS]))
        with refuses(f"cp_context must have at most {TOKENS} tokens in all rows, got {2 * TOKENS}"):
            actual(stretched(stretched(call, 0, 2), 1, TOKENS), context)

    on_threads(2, work)


class Agreeing:
    """One rank of many, all of which say what it says."""

    def __init__(self, size):
        self.rank, self.size = size - 1, size

    def all_gather(self, gathered, contribution):
        gathered.view(self.size, -1).copy_(contribution)


def test_the_most_ranks():
    boundaries = torch.tensor([0, 64 * RANKS])
    context = context_over(_native.transport_communicator(Agreeing(RANKS)), boundaries)
    assert context.shard(torch.arange(64 * RANKS), 0).tolist() == list(range(64 * RANKS - 64, 64 * RANKS))
    with refuses(f"ranks must be from 1 to {RANKS}, got {RANKS + 1}"):
        context_over(_native.transport_communicator(Agreeing(RANKS + 1)), boundaries)
    with refuses(f"ranks must be from 1 to {RANKS}, got {RANKS + 1}"):
        _native.thread_communicators(RANKS + 1, 30)
