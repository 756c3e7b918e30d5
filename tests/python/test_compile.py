"""Every op under torch.compile and autocast, as a registered operator, and in a CUDA graph."""

from dataclasses import replace
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cases
import convolution_cases
import deltarelay
import oracle
import pool_cases
import sparse_cases
from deltarelay import _native
from deltarelay._cli.error_limits import FLOAT32
from deltarelay._context import context_over
from deltarelay._delta_rule.arguments import Options, Tensors
from deltarelay._delta_rule.saved_size import saved_size
from test_mixer_step import CALLS as MIXER_STEPS
from test_mixer_step import make_call as mixer_step_call
from test_sparse import gradients_of_step

SIZES = {"sizes": (16, 24), "heads": (2, 4)}


def mixer(inputs, cu_seqlens):
    """The ops that have gradients, one after another, with work for the compiler between them."""
    x, weight, g, beta = inputs
    packing = {"cu_seqlens": cu_seqlens}
    y, window = deltarelay.causal_conv1d(x * 0.5, weight, output_final_state=True, activation="silu", **packing)
    q, k, v = y.unflatten(-1, (3, 2, -1)).unbind(2)
    options = {"use_qk_l2norm_in_kernel": True, "output_final_state": True, **packing}
    v, _ = deltarelay.chunk_gated_delta_rule(q, k, v, -g[..., 0].abs(), beta.sigmoid(), **options)
    v, state = deltarelay.chunk_kda(q, k, v + 1, -g.abs(), beta.sigmoid(), **options)
    v = deltarelay.varlen_attention(q[0], k[0], v[0], cu_seqlens, causal=True)[None]
    return v.sin(), window, state


def mixer_inputs(device, tokens):
    generator = torch.Generator().manual_seed(tokens)
    shapes = (1, tokens, 96), (96, 4), (1, tokens, 2, 16), (1, tokens, 2)
    x, weight, g, beta = (torch.randn(shape, generator=generator).to(device) for shape in shapes)
    return x, weight, 0.01 * g, beta


def with_gradients(function, inputs, *others):
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = function(leaves, *others)
    return *results, *torch.autograd.grad(sum(x.float().square().sum() for x in results), leaves)


def assert_near(got, want, limit=FLOAT32):
    errors = [oracle.relative_error(*pair) for pair in zip(got, want, strict=True)]
    assert max(errors) <= limit, errors


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_inductor_makes_one_graph_for_every_length(device):
    compiled = torch.compile(mixer, fullgraph=True, dynamic=True)
    for index, boundaries in enumerate(([0, 70, 71, 90, 300], [0, 9, 9, 20, 31, 140, 141])):
        arguments = mixer_inputs(device, boundaries[-1]), torch.tensor(boundaries, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_near(with_gradients(compiled, *arguments), with_gradients(mixer, *arguments))


def test_nothing_breaks_the_graph_without_fullgraph():
    leaves = [x.requires_grad_() for x in mixer_inputs("cpu", 50)]
    assert torch._dynamo.explain(mixer)(leaves, torch.tensor([0, 50])).graph_count == 1


@pytest.mark.parametrize(("dtype", "sizes"), [("bf16", (128, 128)), ("float32", (96, 192)), ("fp16", (1, 1))])
def test_a_compiled_forward_has_room_for_what_it_saves(device, rule, dtype, sizes):
    inputs = cases.make_case(device, rule, [1], sizes=sizes, dtype=dtype, states=False).inputs
    options = Options(kda=rule == "kda")

    def compare():
        for documents, length, packed in product((1, 3, 1000), (0, 1, 63, 65, 129, 1025, 40_000), (False, True)):
            rows = (1, documents * length) if packed else (documents, length)
            tensors = Tensors(**{name: x.expand(*rows, *x.shape[2:]) for name, x in inputs.items()})
            tensors = tensors._replace(cu_seqlens=torch.arange(documents + 1) * length if packed else None)
            exact, room = _native.saved_bytes(tensors, options, None), saved_size(tensors, options)
            assert exact <= room, (documents, length, packed)
            assert length < 40_000 or room < 1.01 * exact, (documents, length, packed)

    cases.on_every_kernel(device, compare)


def test_transitions_compile(device, rule):
    _, k, _, g, beta = cases.make_case(device, rule, [9, 3], states=False, **SIZES).inputs.values()
    arguments = k, g, beta, 4, torch.tensor([0, 9, 12], device=device)
    compiled = torch.compile(deltarelay.chunk_transitions, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_near(compiled(*arguments), deltarelay.chunk_transitions(*arguments), limit=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_gives_the_tokens_its_type(device, compiled):
    function = torch.compile(mixer, fullgraph=True, backend="aot_eager") if compiled else mixer
    inputs, boundaries = mixer_inputs(device, 40), torch.tensor([0, 7, 40], device=device)
    got = with_gradients(torch.autocast(device, torch.bfloat16)(function), inputs, boundaries)
    assert [x.dtype for x in got] == [torch.bfloat16] + [torch.float32] * 6
    want = with_gradients(mixer, (inputs[0].bfloat16(), *inputs[1:]), boundaries)
    assert_near(got, want, limit=0)


def test_autocast_reconciles_the_types_of_q_k_and_v(device, rule):
    inputs = cases.make_case(device, rule, [5], states=False, **SIZES).inputs
    q, k, v, g, beta = inputs.values()
    for op, arguments, types in (
        (cases.OPS[rule], inputs, {"q": q.float(), "k": k.float()}),
        (pool_cases.DECODERS[rule], inputs, {"q": q.float(), "v": v.float()}),
        (deltarelay.state_summary, {"k": k, "v": v, "g": g, "beta": beta}, {"k": k.float()}),
        (deltarelay.varlen_attention, {"q": q[0], "k": k[0], "v": k[0]}, {"q": q[0].float(), "k": k[0].float()}),
    ):
        with torch.autocast(device, torch.bfloat16):
            got = op(**arguments | types)
        assert torch.equal(got[0], op(**arguments)[0])


def pool_case(device, kind, phase, lengths):
    case = pool_cases.make_case(device, kind, lengths, slots=20, **({} if kind == "convolution" else SIZES))
    slots = torch.arange(3 * len(lengths)).view(-1, 3)
    if phase == "decode":
        return replace(case, slots={"state_indices": slots.tolist(), "num_accepted_tokens": [2] * len(lengths)})
    checkpoints = {"checkpoint_indices": slots[:, 1:].tolist(), "checkpoint_every": 2}
    return replace(case, slots={"state_indices": slots[:, 0].tolist(), **checkpoints})


@pytest.mark.parametrize("kind", pool_cases.KINDS)
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_compiled_call_overwrites_its_pool(device, kind, phase):
    for index, lengths in enumerate(([3, 1, 2, 3, 2], [2, 3, 3, 0, 3, 2])):
        case = pool_case(device, kind, phase, lengths)
        if index == 0:
            compiled = torch.compile(case.op(phase), fullgraph=True, dynamic=True, backend="aot_eager")
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_near(pool_cases.actual(case, phase, compiled), pool_cases.actual(case, phase), limit=0)


def test_inductor_does_not_copy_a_pool(device):
    case = pool_case(device, "gdn", "decode", [1, 2])
    arguments, _ = case.arguments()
    pool = arguments["initial_state"] = arguments["initial_state"].contiguous()
    want, memory = pool_cases.actual(case, "decode")
    with mock.patch.object(_native, "decode", wraps=_native.decode) as decode:
        output, _ = torch.compile(case.op("decode"), fullgraph=True)(**arguments)
    assert decode.call_args.args[0].initial_state.data_ptr() == pool.data_ptr()
    assert_near((output[0], pool), (want, memory[::2]), limit=0)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "deltarelay":
            self.calls[operator] = arguments
        return operator(*arguments, **keywords or {})


def test_every_operator_passes_opcheck(device, rule):
    case = cases.make_case(device, rule, [3, 130], dtype="float32", **SIZES)
    cases.fuse_gate(case)
    q, k, v, g, beta = cases.make_case(device, rule, [9], dtype="float32", states=False, **SIZES).inputs.values()
    context = context_over(_native.thread_communicators(1, 30)[0], torch.tensor([0, 9]))
    with Recorder() as recorder:
        context.gather(context.shard(q.clone().requires_grad_())).sum().backward()
        context.share_states(q)
        latent, weight = k[0, :, 0].clone().requires_grad_(), v.flatten()[: 4 * k.shape[3]].view(4, -1)
        deltarelay.latent_attention(
            q[0, :, :1], latent, weight[:, 1:].repeat(k.shape[3], 1), cp_context=context
        ).sum().backward()
        with_gradients(mixer, mixer_inputs(device, 9), torch.tensor([0, 2, 9], device=device))
        cases.actual(case)
        convolution_cases.actual(convolution_cases.make_case(device, [3, 5]))
        pool_cases.DECODERS[rule](q, k, v, g=g, beta=beta, output_final_state=True)
        x, gate, weight = (each.clone().requires_grad_() for each in (q, k, k[0, 0, 0]))
        targets = torch.tensor([3, -1], device=device).expand(1, 9, 2)
        deltarelay.target_logprobs(deltarelay.gated_rms_norm(x, gate, weight).clone(), targets).sum().backward()
        qkv = torch.cat([each.flatten(2) for each in (q, k, v)], 2).requires_grad_()
        weights = {"conv_weight": qkv[0, :4].T.detach(), "norm_weight": v[0, 0, 0]}
        mixed, *_ = deltarelay.delta_mixer(qkv, g, beta, v, key_heads=2, lower_bound=-5.0, **weights)
        mixed.sum().backward()
        deltarelay.delta_mixer_step(**mixer_step_call(device, rule, next(iter(MIXER_STEPS))))
        deltarelay.state_summary(k, v, g, beta)
        deltarelay.state_gradient_summary(q, k, g, beta, v)
        deltarelay.chunk_transitions(k, g, beta, 4)
        deltarelay.merge_attention([deltarelay.varlen_attention(q[0], k[0], k[0], return_stats=True)] * 2)
        gradients_of_step(sparse_cases.make_case(device, [9, 30]))
        for kind in (rule, "convolution"):
            for phase in ("prefill", "decode"):
                pool_cases.actual(pool_case(device, kind, phase, [3, 2]), phase)
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("deltarelay::")}
    assert {operator.name() for operator in recorder.calls} == {name.replace("ordered_", "") for name in registered}
    for operator, arguments in recorder.calls.items():
        if rule == "kda" and any(
            op in operator.name()
            for op in ("convolution", "attention", "norm", "logprobs", "shar", "gather", "select", "indexer")
        ):
            continue  # They got the same arguments for GDN.
        if operator.name().endswith("backward"):
            arguments = [x.detach() if isinstance(x, torch.Tensor) else x for x in arguments]
        with cases.poisoned_allocations():  # The gaps in what a forward saves are compared too.
            # Eager code gets an expanded gradient, which takes another kernel of the mixer's norm on a GPU.
            limits = {"rtol": FLOAT32, "atol": 1e-5} if "mixer" in operator.name() else {}
            torch.library.opcheck(operator, tuple(arguments), **limits)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_cuda_graph_replays_with_new_boundaries(compiled):
    inputs, boundaries = mixer_inputs("cuda", 128), torch.tensor([0, 64, 128], device="cuda")
    function = torch.compile(mixer, fullgraph=True, backend="aot_eager") if compiled else mixer
    step = partial(with_gradients, function, inputs, boundaries)
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    boundaries[1] = 1
    graph.replay()
    assert_near(replayed, step(), limit=0)
