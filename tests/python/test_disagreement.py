"""Ranks that make different calls: all raise, and until then no result looks plausible."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import deltarelay
from deltarelay._context import context_over
from ranks import on_threads

BOUNDARIES = torch.tensor([0, 20, 60])


def ones(device, *shape):
    return torch.full(shape, 0.25, device=device, requires_grad=True)


def recurrence(device, context, op=deltarelay.chunk_gated_delta_rule, decays=(), **options):
    x, g = ones(device, 1, 20, 2, 16), ones(device, 1, 20, 2, *decays)
    defaults = {"use_beta_sigmoid_in_kernel": True, "use_gate_in_kernel": True, "A_log": ones(device, 2)}
    return op(x, x, x, -g, x[..., 0], **defaults | options, output_final_state=True, cp_context=context)


def convolution(device, context, **options):
    x = ones(device, 1, 20, 8)
    return deltarelay.causal_conv1d(x, ones(device, 8, 4), **options, output_final_state=True, cp_context=context)


def attention(device, context, **options):
    x = ones(device, 20, 2, 16)
    return deltarelay.varlen_attention(x, x, x, **options, return_stats=True, cp_context=context)


def mixer(device, context, **options):
    tokens = ones(device, 1, 20, 48), ones(device, 1, 20, 1), ones(device, 1, 20, 1), ones(device, 1, 20, 1, 16)
    weights = {"conv_weight": ones(device, 48, 4), "norm_weight": ones(device, 16), "A_log": ones(device, 1)}
    return deltarelay.delta_mixer(*tokens, **weights, **options, output_final_state=True, cp_context=context)


def gather(device, context, dim=0):
    return (context.gather(ones(device, 20, 20), dim),)


# What the last rank changes, and the name in the error. The messages keep their sizes.
DIFFERENCES = [
    (gather, {"boundaries": [0, 7, 60]}, "cp_context"),
    (recurrence, {"scale": 0.3}, "scale"),
    (recurrence, {"use_qk_l2norm_in_kernel": True}, "use_qk_l2norm_in_kernel"),
    (recurrence, {"use_beta_sigmoid_in_kernel": False}, "use_beta_sigmoid_in_kernel"),
    (recurrence, {"allow_neg_eigval": True}, "allow_neg_eigval"),
    (recurrence, {"use_gate_in_kernel": False, "A_log": None}, "use_gate_in_kernel"),
    (recurrence, {"lower_bound": -5.0}, "lower_bound"),
    (recurrence, {"op": deltarelay.chunk_kda, "decays": (16,)}, "the op"),
    (convolution, {"activation": "silu"}, "activation"),
    (attention, {"scale": 0.3}, "scale"),
    (mixer, {"scale": 0.3}, "scale"),
    (mixer, {"eps": 1e-3}, "eps"),
    (mixer, {"activation": "sigmoid"}, "activation"),
    (gather, {"dim": 1}, "dim"),
]
# These would also change the messages.
OTHER_MESSAGES = [
    *((op, {"boundaries": [0, 7, 60]}, "cp_context") for op in (recurrence, convolution, attention, mixer)),
    (attention, {"causal": True}, "causal and window"),
]


def calls_of(device, communicator, op, change, **options):
    """The call that all ranks agree on, and the one that the last rank changes."""
    change = dict(change)
    context = context_over(communicator, BOUNDARIES, **options)
    other = context_over(communicator, torch.tensor(change.pop("boundaries", [0, 20, 60])), **options)
    good = partial(op, device, context)
    return good, partial(op, device, other, **change) if communicator.rank == 2 else good


def differs(name):
    return f"{name} must be the same on every rank, got different values on ranks 0 and 2"


@pytest.mark.parametrize(("op", "change", "name"), DIFFERENCES + OTHER_MESSAGES)
def test_checked_calls_name_what_differs(device, op, change, name):
    def work(communicator):
        good, bad = calls_of(device, communicator, op, change, check_calls=True)
        want = good()
        with pytest.raises(RuntimeError, match=differs(name)):
            bad()
        assert all(map(torch.equal, good(), want))

    on_threads(3, work)


@pytest.mark.parametrize(("op", "change", "name"), DIFFERENCES)
def test_watched_calls_give_nan_and_the_next_one_raises(device, op, change, name):
    def work(communicator):
        good, bad = calls_of(device, communicator, op, change)
        want = good()
        assert all(x.isnan().all() for x in bad())
        with pytest.raises(RuntimeError, match=rf"an earlier \w+ gave NaN: {differs(name)}"):
            good()
        assert all(map(torch.equal, good(), want))

    on_threads(3, work)


@pytest.mark.parametrize("op", [recurrence, convolution, attention, mixer])
def test_backwards_of_different_contexts_give_nan_and_the_next_context_raises(device, op):
    def work(communicator):
        # They differ in an option that leaves the messages alone.
        contexts = [context_over(communicator, BOUNDARIES, attention_method=each) for each in ("auto", "allgather")]
        output = [op(device, context)[0] for context in contexts][communicator.rank == 2]
        gradients = torch.autograd.grad(output.sum(), leaves_of(output.grad_fn))
        assert all(x.isnan().all() for x in gradients)
        with pytest.raises(RuntimeError, match=f"build_cp_context: an earlier .* {differs('cp_context')}"):
            context_over(communicator, BOUNDARIES)

    on_threads(3, work)


def leaves_of(node):
    if hasattr(node, "variable"):
        return [node.variable]
    return [leaf for each, _ in node.next_functions if each is not None for leaf in leaves_of(each)]


@pytest.mark.parametrize("op", [recurrence, convolution, attention, mixer])
def test_backwards_under_one_context_must_come_in_one_order(device, op):
    def work(communicator):
        context = context_over(communicator, BOUNDARIES, check_calls=True)
        losses = [op(device, context)[0].sum() for _ in range(2)]
        with pytest.raises(RuntimeError, match=differs("the order of the backwards")):
            losses[communicator.rank == 2].backward(retain_graph=True)
        with FlopCounterMode(display=False) if communicator.rank == 1 else nullcontext():
            losses[0].backward()

    on_threads(3, work)


def test_one_rank_may_repeat_a_watched_call_that_raised(device):
    def work(communicator):
        context = context_over(communicator, BOUNDARIES)
        want = convolution(device, context)
        if communicator.rank == 2:
            with pytest.raises(ValueError, match="activation must be"):
                convolution(device, context, activation="tanh")
        assert all(map(torch.equal, convolution(device, context), want))

    on_threads(3, work)


def test_unwatched_calls_compare_nothing(device):
    def work(communicator):
        good, bad = calls_of(device, communicator, recurrence, {"scale": 0.3}, watch_calls=False)
        assert all(x.isfinite().all() for x in (*bad(), *good()))

    on_threads(3, work)
