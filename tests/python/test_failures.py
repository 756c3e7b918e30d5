"""Under `check_calls`, a failure around an op on one rank raises on all, and leaves the context usable."""

from contextlib import nullcontext
from itertools import count

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import deltarelay
from entries import BOUNDARIES, assert_equal, make_tensors, results_and_gradients
from ranks import on_contexts

FAILURE = OSError("the disk is full")  # One object, raised again and again.


def fail(*_):
    raise FAILURE


def fails_together(step, failing):
    """`step(context, fails)` runs on three ranks, the middle one of which `failing` gets `fails`."""

    def work(context):
        is_middle, want = context.shard(torch.arange(6), 0)[0] == 2, step(context, None)
        for fails in failing:
            with pytest.raises(Exception, match="the disk is full|weight must" if is_middle else "an error on rank 1"):
                step(context, fails if is_middle else None)
            assert_equal(step(context, None), want)

    checkpoint(torch.neg, torch.ones(1), use_reentrant=False)  # Its first call imports, which threads must not race in.
    on_contexts(3, BOUNDARIES, work, check_calls=True)


@pytest.mark.parametrize("mode", [nullcontext, lambda: FlopCounterMode(display=False)], ids=["eager", "as operators"])
@pytest.mark.parametrize("entry", ["training", "convolution", "mixer", "attention"])
def test_a_hook_that_fails_to_pack_or_to_unpack(device, entry, mode):
    def step(context, hooks):
        dim, tensors = 0 if entry == "attention" else 1, make_tensors(entry, device)
        tensors = {name: context.shard(x, dim) if x.shape[dim:][:1] == (6,) else x for name, x in tensors.items()}
        with mode(), saved_tensors_hooks(*hooks) if hooks else nullcontext():
            return results_and_gradients(entry, tensors, cp_context=context)

    fails_together(step, [(fail, torch.Tensor.detach), (torch.Tensor.detach, fail)])


@pytest.mark.parametrize("how", ["between ops", "within an op"])
def test_a_recomputation_that_fails_before_any_of_its_ops(device, how):
    whole, weight, _ = make_tensors("convolution", device).values()

    def step(context, failing_call):
        calls = count(-3)  # The recomputation's are 0, 1 and 2.

        def function(x):
            for _ in range(3):
                fails = next(calls) == failing_call
                if fails and how == "between ops":
                    fail()
                x, _ = deltarelay.causal_conv1d(x, weight.T if fails else weight, cp_context=context)
            return x

        x = context.shard(whole).requires_grad_()
        return torch.autograd.grad(checkpoint(function, x, use_reentrant=False, preserve_rng_state=False).sum(), x)

    fails_together(step, range(3))


def test_a_second_derivative_on_one_rank():
    def work(context):
        x, weight, _ = make_tensors("convolution").values()
        is_first, x = context.shard(torch.arange(6), 0)[0] == 0, context.shard(x).requires_grad_()
        output, _ = deltarelay.causal_conv1d(x, weight, cp_context=context)
        with pytest.raises(RuntimeError, match="no second derivative" if is_first else "an error on rank 0"):
            torch.autograd.grad(output.sum(), x, create_graph=bool(is_first))

    on_contexts(2, BOUNDARIES, work, check_calls=True)
