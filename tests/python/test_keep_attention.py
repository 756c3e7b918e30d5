"""Activation checkpointing that keeps attention's results."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import deltarelay
from deltarelay import _native
from ranks import on_contexts

kept = partial(checkpoint, use_reentrant=False, context_fn=deltarelay.keep_attention)


@pytest.fixture
def forwards():
    with mock.patch.object(_native, "attention_forward", wraps=_native.attention_forward) as counted:
        yield lambda: len(counted.call_args_list)


def make_tokens(device="cpu"):
    return torch.randn(50, 2, 16, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()


def attend(x, **options):
    return deltarelay.varlen_attention(x.sin(), x.cos(), x, causal=True, **options)


def twice(x, **options):
    return attend(attend(x, **options), **options).square()


def gradient(output, x, **options):
    return torch.autograd.grad(output.sum(), x, **options)[0]


def test_no_backward_repeats_a_forward(device, forwards):
    x = make_tokens(device)
    outputs = [kept(twice, x), kept(twice, 2 * x)]  # Two microbatches are in flight.
    got = [gradient(output, x, retain_graph=True) for output in (*outputs, *outputs)]
    assert forwards() == 4
    assert all(map(torch.equal, got, [gradient(twice(x), x), gradient(twice(2 * x), x)] * 2))


def test_under_a_context(device, forwards):
    whole = make_tokens(device)

    def work(context):
        x, function = context.shard(whole, 0).detach().requires_grad_(), partial(twice, cp_context=context)
        assert torch.equal(gradient(kept(function, x), x), gradient(function(x), x))

    on_contexts(3, [0, 7, 50], work, layout="zigzag", check_calls=True)
    assert forwards() == 3 * (2 + 2)


def test_a_checkpoint_and_a_backward_within_the_function():
    def function(x):
        inner = x.detach().requires_grad_()
        return twice(x * gradient(checkpoint(attend, inner, use_reentrant=False), inner))

    x = make_tokens()
    assert torch.equal(gradient(kept(function, x), x), gradient(function(x), x))


def test_a_changed_output_and_another_call_are_refused():
    x, lengths = make_tokens(), iter([50, 40])
    with pytest.raises(RuntimeError, match=r"keep_attention: .*changed in place"):
        gradient(kept(lambda x: attend(x).mul_(2).square(), x), x)
    with pytest.raises(RuntimeError, match="keep_attention: the function must repeat its calls"):
        gradient(kept(lambda x: attend(x[: next(lengths)]), x), x)
