"""A tracer records the call or is refused: none gets a graph of allocations, or loses a tangent."""

from contextlib import nullcontext

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from entries import DIFFERENTIABLE, ENTRIES, assert_equal, forward, leaves_of, make_tensors

OPS = [entry for entry in ENTRIES if entry != "shard"]  # That one is PyTorch's own operations.
ALONE = [entry for entry in OPS if entry not in ("gather", "share_states", "latent")]


def of_the_first(entry):
    """The call as a function of its first tensor, and that tensor."""
    tensors = make_tensors(entry)
    name, first = next(iter(tensors.items()))
    return lambda x: forward(entry, {name: y.clone() for name, y in tensors.items()} | {name: x}), first


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("entry", ALONE)
def test_jit_trace_is_refused(entry):
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot record the call"):
        torch.jit.trace(*of_the_first(entry))


@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize("entry", ALONE)
def test_make_fx_records_the_call(entry, pre_dispatch):
    function, x = of_the_first(entry)
    assert_equal(make_fx(function, pre_dispatch=pre_dispatch)(x)(x / 2), function(x / 2))


@pytest.mark.parametrize("entry", DIFFERENTIABLE)
def test_a_traced_backward_of_an_eager_forward(entry):
    tensors = make_tensors(entry)
    leaves, output = leaves_of(entry, tensors), forward(entry, tensors)[0]

    def backward(incoming):
        return torch.autograd.grad(output, leaves, incoming, retain_graph=True)

    assert_equal(make_fx(backward)(torch.ones_like(output))(output.detach()), backward(output.detach()))


@pytest.mark.parametrize("mode", [nullcontext, lambda: FlopCounterMode(display=False)], ids=["eager", "under a mode"])
@pytest.mark.parametrize("entry", OPS)
def test_a_tangent_is_refused(entry, mode):
    function, x = of_the_first(entry)
    with forward_ad.dual_level(), mode(), pytest.raises(NotImplementedError, match="no forward mode"):
        function(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("entry", [entry for entry in DIFFERENTIABLE if entry in ALONE])
def test_a_tangent_of_an_incoming_gradient_is_refused(entry):
    function, x = of_the_first(entry)
    output = function(x.requires_grad_())[0]
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward mode"):
        output.backward(forward_ad.make_dual(output.detach(), output.detach()))


def test_shard_keeps_a_tangent_or_refuses_it():
    function, x = of_the_first("shard")
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        assert torch.equal(*forward_ad.unpack_dual(function(dual)[0]))
        with FlopCounterMode(display=False), pytest.raises(NotImplementedError, match="no forward mode"):
            function(dual)
