"""Calls under a context as operators: in compiled graphs, and in selective activation checkpointing."""

import gc
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import deltarelay
from deltarelay import _failures, _native
from deltarelay._context import context_over
from entries import assert_equal, make_tensors
from ranks import on_contexts, on_threads

pytestmark = pytest.mark.usefixtures("compiler_on_threads")
whole_graph = partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def make_inputs(device, tokens=12):
    x = torch.rand(1, tokens, 24, generator=torch.Generator().manual_seed(0))
    return x.to(device), make_tensors("convolution", device)["weight"]


def model(context, x, weight):
    options = {"output_final_state": True, "cp_context": context}
    y, window = deltarelay.causal_conv1d(context.shard(x), weight, **options)
    q, k, v = y.unflatten(-1, (3, 2, 4)).unbind(2)
    v, state = deltarelay.chunk_kda(q, k, v, -q / 99, k[..., 0] / 9, use_qk_l2norm_in_kernel=True, **options)
    weights = {"conv_weight": weight, "norm_weight": weight[:4, 0], "lower_bound": -0.1}
    v, _, _ = deltarelay.delta_mixer(y, q[..., 0], k[..., 0], v, **weights, **options)
    v = deltarelay.varlen_attention(q[0], k[0], v[0], causal=True, cp_context=context)
    return context.gather(v, 0), window, context.share_states(state)


def convolve(context, x, weight, activation=None):
    return deltarelay.causal_conv1d(x, weight, activation=activation, cp_context=context)[:1]


def attend(context, x, weight):
    q, k, v = convolve(context, x, weight)[0][0].unflatten(-1, (3, 2, 4)).unbind(1)
    return (deltarelay.varlen_attention(q, k, v, causal=True, cp_context=context).sin(),)


def step(function, context, *inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = function(context, *leaves)
    return *results, *torch.autograd.grad(sum(x.square().sum() for x in results), leaves)


def alone(boundaries=(0, 5, 12)):
    return context_over(_native.thread_communicators(1, 30)[0], torch.tensor(boundaries))


def test_one_graph_serves_every_context(device):
    compiled, inputs = whole_graph(model), make_inputs(device)

    def work(context):
        assert_equal(step(compiled, context, *inputs), step(model, context, *inputs))

    on_contexts(2, [0, 5, 7, 12], work, check_calls=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        on_contexts(3, [0, 1, 1, 4, 9, 12], work, shard_sizes=[2, 7, 3], method="p2p")
        on_contexts(2, [0, 9, 12], work, layout="zigzag", ulysses_degree=2)


def test_inductor_keeps_every_call_in_order_on_a_rank_without_tokens(device):
    def function(context, x, weight):
        convolve(context, x[..., :1], weight[:1])
        first, again, narrow = (convolve(context, x[..., :size], weight[:size])[0] for size in (24, 24, 3))
        return narrow.sin(), first * again

    _, context = on_contexts(2, [0, 12], lambda each: each, shard_sizes=[12, 0], watch_calls=False)  # It sends nothing.
    x, weight = make_inputs(device, tokens=0)
    compiled = torch.compile(function, fullgraph=True, options={"cpp.vec_isa_ok": False})  # It has no loop to compile.
    with mock.patch.object(_failures, "collective", wraps=_failures.collective) as calls:
        step(lambda context, x: compiled(context, x, weight), context, x)
    assert [call.args[2].x.shape[2] for call in calls.call_args_list] == [1, 24, 24, 3, 3, 24, 24]


@pytest.mark.parametrize("budget", [0.0, 0.5])
def test_a_memory_budget_repeats_no_call(budget):
    def function(context, x, weight):
        return (convolve(context, context.shard(x).sin(), weight)[0].cos(),)

    inputs = alone(), *make_inputs("cpu")
    want = step(function, *inputs)
    with (
        torch._functorch.config.patch(activation_memory_budget=budget),
        mock.patch.object(_native, "convolution_forward", wraps=_native.convolution_forward) as calls,
    ):
        assert_equal(step(torch.compile(function, backend="aot_eager"), *inputs), want)
    assert calls.call_count == 1


def test_a_context_lasts_until_the_backward_and_no_longer():
    x, weight = make_inputs("cpu")
    for function in (convolve, whole_graph(convolve)):
        context = alone()
        owner, (output,) = weakref.ref(context._owner), function(context, x, weight.requires_grad_())
        del context
        gc.collect()
        assert_equal(torch.autograd.grad(output.square().sum(), weight), step(convolve, alone(), x, weight)[2:])
        del output
        gc.collect()
        assert owner() is None


def test_a_context_that_only_a_copied_tensor_names_is_missed():
    x, weight = make_inputs("cpu")
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        (output,) = whole_graph(convolve)(alone(), x, weight.requires_grad_())
    gc.collect()
    with pytest.raises(RuntimeError, match="cp_context must be kept until the backward has run"):
        output.sum().backward()


def test_a_failure_in_a_compiled_call_reaches_the_other_ranks():
    whole, weight = make_inputs("cpu")
    compiled, may_break = whole_graph(convolve), torch.compile(convolve, backend="aot_eager")

    def work(communicator):
        context, bad = context_over(communicator, torch.tensor([0, 12]), check_calls=True), communicator.rank == 1
        x, error = context.shard(whole), ValueError if bad else RuntimeError
        with pytest.raises(error, match="weight must have shape" if bad else "an error on rank 1"):
            compiled(context, x, weight[:5] if bad else weight)
        with pytest.raises(error, match="activation must be" if bad else "an error on rank 1"):
            may_break(context, x, weight, "relu" if bad else None)
        assert_equal(compiled(context, x, weight), convolve(context, x, weight))

    on_threads(2, work)


def save_attention():
    return create_selective_checkpoint_contexts([torch.ops.deltarelay.attention.default])


def checkpointed(function, **options):
    return partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False, **options)


@pytest.mark.parametrize(
    ("make", "convolutions"),
    [
        pytest.param(lambda: checkpointed(attend, context_fn=save_attention), 2, id="selective"),
        pytest.param(lambda: whole_graph(checkpointed(attend, context_fn=save_attention)), 1, id="selective, compiled"),
        pytest.param(lambda: whole_graph(checkpointed(attend)), 1, id="whole, compiled"),
        pytest.param(
            lambda: whole_graph(checkpointed(attend, context_fn=deltarelay.keep_attention)), 1, id="kept, compiled"
        ),
        pytest.param(
            lambda: checkpointed(whole_graph(attend), context_fn=deltarelay.keep_attention),
            2,
            id="kept, around a graph",
        ),
    ],
)
def test_checkpointing_runs_attention_once(device, make, convolutions):
    function, (whole, weight) = make(), make_inputs(device)

    def work(context):
        inputs, before = (context.shard(whole), weight), context._owner.native.compared_calls
        got = step(function, context, *inputs)
        assert context._owner.native.compared_calls - before == convolutions + 3  # Attention, and two backwards.
        assert_equal(got, step(attend, context, *inputs))

    checkpoint(torch.neg, torch.ones(1), use_reentrant=False)  # Its first call imports, which threads must not race in.
    on_contexts(2, [0, 9, 12], work, check_calls=True)
