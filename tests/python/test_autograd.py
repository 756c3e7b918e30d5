"""What a call saves belongs to that call, and tracers see the same operation."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import calls
import deltarelay
from cases import OPS, actual, assert_same_bits, fuse_gate, make_case
from ranks import on_contexts


def start(case, op):
    """Runs a forward, and returns the function that finishes the case."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in case.inputs.items()}
    boundaries = torch.tensor(case.boundaries, device=case.device)
    results = op(**leaves, **case.options, cu_seqlens=boundaries, output_final_state=True)

    def finish(**options):
        incoming = (case.grad_output, case.grad_final_state)
        gradients = torch.autograd.grad(results, list(leaves.values()), incoming, **options)
        names = ["output", "final_state", *(f"d{name}" for name in leaves)]
        return dict(zip(names, (*results, *gradients), strict=True))

    return finish


def test_microbatches_finish_in_any_order_and_twice(device, rule):
    cases = [make_case(device, rule, lengths) for lengths in ([100, 30], [7], [64, 64, 1])]
    pending = [start(case, OPS[rule]) for case in cases]
    for index in (1, 0, 2, 0):
        assert_same_bits(pending[index](retain_graph=True), actual(cases[index]))


def test_activation_checkpointing(device, rule):
    case = make_case(device, rule, [100, 30])
    finish = start(case, lambda **arguments: checkpoint(OPS[rule], use_reentrant=False, **arguments))
    assert_same_bits(finish(), actual(case))


def moved(tensor):
    """A copy that lies 64 bytes further on, counted modulo 4,096: the least alignment that a saved buffer needs."""
    memory = tensor.new_empty(tensor.numel() + 4096)
    start = (tensor.data_ptr() + 64 - memory.data_ptr()) % 4096 // tensor.element_size()
    return memory[start : start + tensor.numel()].view(tensor.shape).copy_(tensor)


def test_saved_tensors_may_move(device, rule):
    case = make_case(device, rule, [300, 30])
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, moved):
        finish = start(case, OPS[rule])
    assert_same_bits(finish(), actual(case))


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("op", calls.TRAINING)
def test_saved_tensors_may_move_under_a_context(device, op, degree):
    call = calls.make_call(device, op, [5, 90], heads=(2, 2), sizes=(8, 8))

    def work(context):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, moved):
            got = calls.actual(call, context)
        return got, calls.actual(call, context)

    for got, want in on_contexts(4, call.boundaries, work, ulysses_degree=degree):
        assert_same_bits(got, want)


def test_an_input_changed_before_the_backward_is_caught(rule):
    case = make_case("cpu", rule, [10])
    finish = start(case, OPS[rule])
    case.inputs["k"].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        finish()


class Passing(TorchDispatchMode):
    """Under any mode, such as that of selective checkpointing, the calls are operators."""

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("op", calls.TRAINING)
def test_a_second_derivative_is_refused(op, traced, monkeypatch):
    monkeypatch.setattr(torch.autograd, "grad", partial(torch.autograd.grad, create_graph=True))
    call = calls.make_call("cpu", op, [10], sizes=(8, 8))
    with Passing() if traced else nullcontext(), pytest.raises(RuntimeError, match="no second derivative"):
        calls.actual(call)


def test_forward_mode_is_refused():
    x, gate = torch.ones(1, 5, 1, 8), torch.zeros(1, 5, 1)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        for call in (
            partial(deltarelay.chunk_gated_delta_rule, x, x, dual, gate, gate),
            partial(deltarelay.fused_recurrent_kda, x, x, dual, -x, gate),
            partial(deltarelay.causal_conv1d, dual[:, :, 0], torch.ones(8, 4)),
            partial(deltarelay.varlen_attention, x[0], x[0], dual[0]),
        ):
            with pytest.raises(NotImplementedError, match="forward mode"):
                call()


def test_one_compiled_graph_serves_every_length(rule):
    compiled = torch.compile(OPS[rule], fullgraph=True, dynamic=True, backend="aot_eager")
    for index, lengths in enumerate(([70, 20, 10], [9, 100, 11, 0, 5])):
        case = make_case("cpu", rule, lengths, sizes=(16, 24))
        fuse_gate(case)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_same_bits(start(case, compiled)(), actual(case))


def test_summaries_compile(rule):
    def both(q, k, v, g, beta):
        return *deltarelay.state_summary(k, v, g, beta), deltarelay.state_gradient_summary(q, k, g, beta, v)

    inputs = make_case("cpu", rule, [20], sizes=(8, 12), states=False).inputs
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(**inputs), both(**inputs), rtol=0, atol=0)
    with torch._subclasses.FakeTensorMode() as mode:
        shapes = [each.shape for each in both(**{name: mode.from_tensor(x) for name, x in inputs.items()})]
    assert shapes == [(1, 2, 8, 12), (1, 2, 8, 8), (1, 2, 8, 12)]
