"""`delta_mixer_step` against the three ops that it stands for, which have tests of their own against the oracle."""

import re
from itertools import accumulate

import pytest
import torch

import cases
import deltarelay
import oracle
import pool_cases
from deltarelay._cli.error_limits import limit

POOLS = "initial_state", "initial_conv_state"
DRAFTS = {
    "state_indices": [[1, 2, 3], [4, 5, 6], [0, 0, 0], [7, 8, 9], [1, 2, 3]],
    "num_accepted_tokens": [3, 1, 0, 2, 1],
}
# The sequences' lengths, whether they are packed, the convolution's columns, and the slots.
CALLS = {
    "one token": ([1] * 4, False, 3, {"state_indices": [3, 0, -1, 5], "has_initial_state": [True, True, True, False]}),
    "spare columns": ([2] * 2, False, 6, {"state_indices": [3, 1], "history_first": True}),
    "rolling window": ([3, 2, 3, 1, 0], True, 5, DRAFTS | {"history_first": True}),
    "a slot for each draft": ([3, 2, 3, 1, 0], True, 4, DRAFTS),
    "any lengths": ([11, 1], True, 3, {"state_indices": [3, 1]}),
}


def make_call(device, rule, name, dtype="bf16", pool="float32", v_first=True, heads=(2, 4), size=128):
    lengths, packed, columns, slots = CALLS[name]
    generator = torch.Generator().manual_seed(0)

    def random(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator).to(device, cases.DTYPES[dtype])

    tokens = (1, sum(lengths) + 2) if packed else (len(lengths), lengths[0])
    channels, decays = (2 * heads[0] + heads[1]) * size, (heads[1], size) if rule == "kda" else (heads[1],)
    qkv, gate = random(*tokens, channels + heads[1] * size).split([channels, heads[1] * size], 2)
    slots = slots | ({"cu_seqlens": [0, *accumulate(lengths)]} if packed else {})
    return {
        "qkv": qkv,
        "g": random(*tokens, *decays),
        "beta": random(*tokens, heads[1]),
        "gate": gate.unflatten(2, (heads[1], size)),
        "conv_weight": random(channels, 4),
        "conv_bias": random(channels),
        "norm_weight": random(size, dtype="float32"),
        "A_log": random(heads[1], dtype="float32") - 2,
        "dt_bias": random(*decays).flatten(),
        "initial_state": random(10, heads[1], size, size, dtype=pool),
        "initial_conv_state": random(10, columns, channels).mT if v_first else random(10, channels, columns),
        "key_heads": heads[0],
        "activation": "sigmoid" if rule == "kda" else "silu",
        "state_v_first": v_first,
        "padding_slot": 0,
        **{
            key: torch.tensor(value, device=device) if isinstance(value, list) else value
            for key, value in slots.items()
        },
    }


def three_ops(
    qkv, g, beta, gate, conv_weight, conv_bias, norm_weight, initial_conv_state, key_heads, activation, **rest
):
    history_first, size = rest.pop("history_first", None), gate.shape[3]
    slots = {key: x for key, x in rest.items() if key not in ("A_log", "dt_bias", "initial_state", "state_v_first")}
    if history_first and slots["state_indices"].dim() == 2:
        slots["state_indices"] = slots["state_indices"][:, 0]
    mixed, _ = deltarelay.causal_conv1d_update(
        qkv, initial_conv_state, None, conv_weight, conv_bias, "silu", history_first=history_first, **slots
    )
    q, k, v = mixed.unflatten(2, (-1, size)).split([key_heads, key_heads, gate.shape[2]], 2)
    inside = dict.fromkeys(["use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"], True)
    o, _ = pool_cases.DECODERS["kda" if g.dim() == 4 else "gdn"](q, k, v, g=g, beta=beta, **inside, **rest)
    return deltarelay.gated_rms_norm(o, gate, norm_weight, activation=activation)


def results(op, call):
    pools = {name: call[name].clone() for name in POOLS}
    with cases.poisoned_allocations():
        return op(**call | pools), pools


def check(call):
    (got, pools), (want, want_pools) = results(deltarelay.delta_mixer_step, call), results(three_ops, call)
    torch.testing.assert_close(pools, want_pools, rtol=0, atol=0)
    assert not torch.equal(pools["initial_state"], call["initial_state"])
    assert oracle.relative_error(got, want) <= limit("output", got.dtype, "typical") / 10
    assert torch.equal(got.flatten(2).any(2), want.flatten(2).any(2))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize(("dtype", "pool"), [("bf16", "float32"), ("fp16", "fp16"), ("float32", "bf16")])
def test_it_is_the_three_ops(device, rule, name, v_first, dtype, pool):
    check(make_call(device, rule, name, dtype, pool, v_first))


@pytest.mark.parametrize(("heads", "size"), [((1, 1), 128), ((1, 3), 128), ((1, 8), 128), ((2, 2), 24)])
def test_other_heads(device, rule, heads, size):
    check(make_call(device, rule, "rolling window", heads=heads, size=size))


@pytest.mark.parametrize("with_out", [False, True])
def test_a_compiled_step_writes_both_pools(device, with_out):
    call = make_call(device, "gdn", "rolling window", heads=(1, 1))
    want = results(deltarelay.delta_mixer_step, call)
    out = {"out": torch.empty_like(call["gate"])} if with_out else {}
    got = results(torch.compile(deltarelay.delta_mixer_step, fullgraph=True, backend="aot_eager"), call | out)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert not with_out or got[0] is out["out"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["one token", "rolling window"])
def test_a_step_is_one_launch_in_a_graph(rule, name):
    call = make_call("cuda", rule, name)
    want = results(deltarelay.delta_mixer_step, call)
    graph, out = torch.cuda.CUDAGraph(), torch.empty_like(want[0])
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    deltarelay.delta_mixer_step(**call | {"state_indices": torch.zeros_like(call["state_indices"])}, out=out)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1  # The zeros, and nothing between ops.
    with torch.cuda.graph(graph):
        deltarelay.delta_mixer_step(**call, out=out)
    graph.replay()
    torch.testing.assert_close((out, {name: call[name] for name in POOLS}), want, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("pool", "v_first"), [("float32", True), ("bf16", True), ("bf16", False)])
def test_the_bits_do_not_depend_on_the_batch(rule, pool, v_first):
    call = make_call("cuda", rule, "one token", pool=pool, v_first=v_first)
    want, many = results(deltarelay.delta_mixer_step, call), {"state_indices": call["state_indices"].new_zeros(400)}
    many["state_indices"][:4] = call["state_indices"]
    many |= {key: torch.cat([call[key]] * 100) for key in ("qkv", "g", "beta", "gate", "has_initial_state")}
    for op, (output, pools) in ((deltarelay.delta_mixer_step, want), (three_ops, results(three_ops, call))):
        got, got_pools = results(op, call | many)
        torch.testing.assert_close((got[:4], got_pools), (output, pools), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda call: {"state_indices": None}, "state_indices must be a tensor"),
        (lambda call: {"initial_conv_state": None}, "initial_conv_state must be a tensor"),
        (lambda call: {"num_accepted_tokens": None}, "num_accepted_tokens must come with history_first"),
        (
            lambda call: {"initial_state": call["initial_state"][:, :0]},
            "the recurrence's initial_state must have shape",
        ),
        (
            lambda call: {"initial_conv_state": call["initial_conv_state"][..., :4]},
            "initial_conv_state must have at least W - 2 + S = 5 columns, got 4",
        ),
        (lambda call: {"norm_weight": call["norm_weight"][:5]}, "the norm's weight must have shape"),
        (lambda call: {"conv_weight": call["conv_weight"][:5]}, "the convolution's weight must have shape"),
        (lambda call: {"out": call["gate"]}, "output is written, so it must have memory of its own"),
    ],
)
def test_a_bad_step_writes_nothing(device, change, message):
    call = make_call(device, "gdn", "rolling window", heads=(1, 1))
    before = {name: call[name].clone() for name in POOLS}
    with pytest.raises((ValueError, TypeError), match=rf"^delta_mixer_step: {re.escape(message)}"):
        deltarelay.delta_mixer_step(**call | change(call))
    torch.testing.assert_close({name: call[name] for name in POOLS}, before, rtol=0, atol=0)
