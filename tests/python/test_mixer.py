"""`delta_mixer` against the oracle, and against the three ops that it chains."""

from functools import partial

import pytest
import torch
from torch.nn.functional import silu

import deltarelay
import oracle
from cases import DTYPES, assert_same_bits, on_every_kernel, poisoned_allocations
from deltarelay._cli.error_limits import FLOAT32, SIXTEEN_BIT
from ranks import on_contexts

BOUNDARIES = [0, 70, 70, 71, 203]
BY_TOKEN = ("qkv", "g", "beta", "gate")
both_modes = pytest.mark.parametrize("recompute", [True, False])


def make_inputs(device, rule, dtype="float32", sizes=(24, 40), rows=(1, 203), documents=4, heads=(2, 4)):
    torch.manual_seed(0)
    (key_dim, value_dim), value_heads = sizes, heads[1]
    channels = 2 * heads[0] * key_dim + value_heads * value_dim
    decays = (value_heads, key_dim) if rule == "kda" else (value_heads,)
    shapes = {"qkv": (channels,), "g": decays, "beta": (value_heads,), "gate": (value_heads, value_dim)}
    tensors = {name: torch.randn(*rows, *shape).to(DTYPES[dtype]) for name, shape in shapes.items()} | {
        "conv_weight": torch.randn(channels, 4) / 2,
        "conv_bias": torch.randn(channels) / 4,
        "norm_weight": 1 + torch.randn(value_dim) / 4,
        "A_log": torch.randn(value_heads) / 4,
        "dt_bias": torch.randn(decays).flatten() - 4,
        "initial_state": torch.randn(documents, value_heads, key_dim, value_dim) / 4,
        "initial_conv_state": torch.randn(documents, channels, 4),
    }
    return {name: x.to(device) for name, x in tensors.items()}


def with_gradients(op, inputs, shard=lambda x: x):
    leaves = {name: (shard(x) if name in BY_TOKEN else x).detach().requires_grad_() for name, x in inputs.items()}
    results = dict(zip(("output", "state", "conv_state"), op(**leaves), strict=True))
    incoming = shard(inputs["gate"].flip(1)), inputs["initial_state"].flip(1), inputs["initial_conv_state"].flip(1)
    incoming = [x.to(result) for x, result in zip(incoming, results.values(), strict=True)]
    gradients = torch.autograd.grad(list(results.values()), list(leaves.values()), incoming)
    return {name: x.detach() for name, x in results.items()} | {
        f"d{name}": x for name, x in zip(leaves, gradients, strict=True)
    }


def heads_of(qkv, gate):
    keys = (qkv.shape[-1] - gate.shape[2:].numel()) // 2
    q, k, v = qkv.tensor_split([keys, 2 * keys], -1)
    return q.unflatten(-1, (2, -1)), k.unflatten(-1, (2, -1)), v.unflatten(-1, gate.shape[2:])


def by_the_oracle(
    qkv, g, beta, gate, conv_weight, conv_bias, norm_weight, A_log, dt_bias, initial_state, initial_conv_state
):
    convolved, conv_state = oracle.causal_conv(qkv[0], conv_weight, BOUNDARIES, initial_conv_state)
    q, k, v = heads_of(silu(convolved + conv_bias)[None], gate)
    tokens = oracle.l2norm(q), oracle.l2norm(k), v, oracle.log_decay(g, A_log, dt_bias, -5), 2 * beta.double().sigmoid()
    output, state = oracle.delta_rule(*tokens, scale=0.1, initial_state=initial_state, cu_seqlens=BOUNDARIES)
    return oracle.gated_rms_norm(output, gate, norm_weight, 1e-3, "sigmoid"), state, conv_state


def by_three_ops(
    qkv, g, beta, gate, conv_weight, conv_bias, norm_weight, initial_conv_state, cu_seqlens=None, **others
):
    shared = {"cu_seqlens": cu_seqlens, "output_final_state": True}
    qkv, conv_state = deltarelay.causal_conv1d(
        qkv, conv_weight, conv_bias, None, initial_conv_state, activation="silu", **shared
    )
    op = deltarelay.chunk_kda if g.dim() == 4 else deltarelay.chunk_gated_delta_rule
    fused = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "use_gate_in_kernel"), True)
    output, state = op(*heads_of(qkv, gate), g, beta, **fused, **shared, **others)
    return deltarelay.gated_rms_norm(output, gate, norm_weight), state, conv_state


def mixer(**options):
    return partial(deltarelay.delta_mixer, key_heads=2, output_final_state=True, **options)


def assert_close(got, want, limit=FLOAT32):
    errors = {name: oracle.relative_error(got[name], want[name]) for name in want}
    assert max(errors.values()) <= limit, errors


@both_modes
def test_every_option_against_the_oracle(device, rule, recompute):
    options = {"scale": 0.1, "allow_neg_eigval": True, "lower_bound": -5, "eps": 1e-3, "activation": "sigmoid"}
    op = mixer(cu_seqlens=torch.tensor(BOUNDARIES, device=device), recompute=recompute, **options)
    want = with_gradients(by_the_oracle, make_inputs("cpu", rule))
    for got in on_every_kernel(device, partial(with_gradients, op, make_inputs(device, rule))).values():
        assert_close(got, want)


@both_modes
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "boundaries"),
    [((1, 210), BOUNDARIES), ((4, 67), None), ((1, 0), [0] * 5)],
    ids=["padded", "dense", "empty"],
)
def test_the_bits_are_those_of_the_three_ops(device, rule, dtype, rows, boundaries, recompute):
    inputs = make_inputs(device, rule, dtype, (128, 128) if device == "cuda" else (24, 40), rows)
    cu_seqlens = boundaries and torch.tensor(boundaries)
    with poisoned_allocations():
        got = with_gradients(mixer(cu_seqlens=cu_seqlens, recompute=recompute), inputs)
    assert_same_bits(got, with_gradients(partial(by_three_ops, cu_seqlens=cu_seqlens), inputs))
    with torch.no_grad():
        assert torch.equal(mixer(cu_seqlens=cu_seqlens, recompute=recompute)(**inputs)[0], got["output"])


@both_modes
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_the_bits_are_the_same_over_many_ranges(rule, dtype, recompute):
    inputs = make_inputs("cuda", rule, dtype, (128, 128), (1, 20_000), heads=(2, 16))
    cu_seqlens = torch.tensor([0, 5, 17_001, 17_001, 19_970])
    with poisoned_allocations():
        got = with_gradients(mixer(cu_seqlens=cu_seqlens, recompute=recompute), inputs)
    assert_same_bits(got, with_gradients(partial(by_three_ops, cu_seqlens=cu_seqlens), inputs))


def test_views_into_one_projection(device, rule):
    inputs = make_inputs(device, rule, "bf16", (128, 128), (4, 33))
    flat = [inputs[name].flatten(2) for name in BY_TOKEN]
    parts = torch.cat(flat, 2).split([x.shape[2] for x in flat], 2)
    views = {name: x.view(inputs[name].shape) for name, x in zip(BY_TOKEN, parts, strict=True)}
    want = with_gradients(mixer(), inputs)
    assert_close(with_gradients(mixer(), inputs | views), want, SIXTEEN_BIT["typical"].gradient)


@both_modes
@pytest.mark.parametrize(
    "options",
    [{"shard_sizes": [71, 0, 2, 130]}, {"layout": "zigzag", "check_calls": True}, {"ulysses_degree": 2}],
    ids=str,
)
def test_ranks_change_nothing(device, rule, recompute, options):
    inputs = make_inputs(device, rule)

    def work(context):
        got = with_gradients(mixer(cp_context=context, recompute=recompute), inputs, context.shard)
        return {
            name: context.gather(x) if name in ("output", *(f"d{each}" for each in BY_TOKEN)) else x
            for name, x in got.items()
        }

    results = on_contexts(4, BOUNDARIES, work, **options)
    summed = {
        name: x if x.shape[:2] == (1, 203) else sum(each[name] for each in results) for name, x in results[0].items()
    }
    assert_close(summed, with_gradients(mixer(cu_seqlens=torch.tensor(BOUNDARIES)), inputs))


def test_it_keeps_only_the_convolutions_output(device, rule):
    inputs = {name: x.requires_grad_() for name, x in make_inputs(device, rule, rows=(4, 64)).items()}
    output = mixer()(**inputs)[0]
    saved = output.grad_fn.saved_tensors
    (own,) = (x for x in saved if x is not None and all(x.data_ptr() != each.data_ptr() for each in inputs.values()))
    assert own.nbytes == inputs["qkv"].nbytes


@both_modes
def test_it_compiles_to_one_graph(device, rule, recompute):
    torch.compiler.reset()
    op = mixer(recompute=recompute)
    compiled = torch.compile(op, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (67, 130):
        inputs = make_inputs(device, rule, "bf16", (128, 128), (4, tokens))
        assert_same_bits(with_gradients(compiled, inputs), with_gradients(op, inputs))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"qkv": torch.ones(4, 5, 255)}, "qkv must have 2 H K . HV V channels, with H = 2, HV = 4 and V = 40, got 255"),
        ({"gate": torch.ones(4, 5, 160)}, r"gate must have .*\[B, T, HV, V\]"),
        ({"gate": torch.ones(4, 5, 4, 40).half()}, "gate must .*float32"),
        ({"key_heads": 3}, "key_heads must divide the 4 heads of gate, got 3"),
        ({"activation": "relu"}, "activation must be .*got 'relu'"),
        ({"conv_weight": torch.ones(3, 4)}, "the convolution's weight must have shape"),
        ({"beta": torch.ones(4, 5, 3)}, "the recurrence's beta must have shape"),
        ({"A_log": None}, "the recurrence's A_log must be a tensor"),
        ({"norm_weight": torch.ones(3)}, "the norm's weight must have shape"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=f"delta_mixer: {message}"):
        mixer()(**make_inputs("cpu", "gdn", rows=(4, 5)) | change)


def test_bad_input_to_the_last_part_on_one_rank_raises_on_all():
    inputs = make_inputs("cpu", "gdn")

    def work(context):
        shard = inputs | {name: context.shard(inputs[name]) for name in BY_TOKEN}
        is_bad = shard["qkv"].shape[1] == 3
        with pytest.raises(ValueError if is_bad else RuntimeError, match=r"the norm's weight|an error on rank 1"):
            mixer(cp_context=context)(**shard | ({"norm_weight": torch.ones(3)} if is_bad else {}))

    on_contexts(2, BOUNDARIES, work, shard_sizes=[200, 3], check_calls=True)


def test_a_context_with_decodes_is_refused():
    def work(context):
        with pytest.raises(ValueError, match="delta_mixer: cp_context must have no decodes, got 1"):
            mixer(cp_context=context)(**make_inputs("cpu", "gdn"))

    on_contexts(1, BOUNDARIES, work, layout="per_document", num_decodes=1)
