"""SGLang's dispatchers run deltarelay on SGLang's own pools, and are compared with its Triton kernels.

Its engine does not run here: a back end is given a pool, and no model runner.
"""

import argparse
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import sglang
import torch
from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_update
from sglang.srt.configs import mamba_utils
from sglang.srt.layers.attention.linear import gdn_backend, kda_backend, selection
from sglang.srt.mem_cache.memory_pool import MambaPool
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context
from sglang.srt.server_args import ServerArgs

import deltarelay
import interpreted_triton  # noqa: F401
import oracle
from deltarelay._cli.error_limits import FLOAT32

HEADS, SIZE, DRAFTS = 2, 32, 4
OURS = {"linear_attn_backend": "deltarelay"}
SLOTS = torch.tensor([3, 1, -1], dtype=torch.int32)
# Token 0 has the children 1 and 2, and token 1 the child 3.
CHILDREN, SIBLINGS, PARENTS = (torch.tensor([row] * 3) for row in ([1, 3, -1, -1], [-1, 2, -1, -1], [0, 0, 0, 1]))

every_rule = pytest.mark.parametrize(("rule", "gate"), [("gdn", {}), ("kda", {}), ("kda", {"lower_bound": -5.0})])


@pytest.fixture(autouse=True)
def _plugins(entry_points):
    load_plugins()
    torch.manual_seed(0)


def make_pool(rule, size=SIZE, topk=2):
    heads = {"tp_world_size": 1, "num_heads": HEADS}
    dtype = mamba_utils.Mamba2StateDType(conv=torch.float32, temporal=torch.float32)
    if rule == "kda":
        shape = mamba_utils.KimiLinearStateShape.create(**heads, head_dim=size)
        params = mamba_utils.KimiLinearCacheParams(shape=shape, layers=[0], dtype=dtype)
    else:
        sizes = {"intermediate_size": HEADS * size, "head_dim": size, "state_size": size}
        shape = mamba_utils.Mamba2StateShape.create(**heads, **sizes, n_groups=HEADS, conv_kernel=4)
        params = mamba_utils.Mamba2CacheParams(shape=shape, layers=[0], dtype=dtype)
    drafts = {"speculative_num_draft_tokens": DRAFTS, "speculative_eagle_topk": topk}
    pool = MambaPool(size=4, spec_state_size=3, cache_params=params, mamba_layer_ids=[0], device="cpu", **drafts)
    generator = torch.Generator().manual_seed(1)
    for states in (pool.mamba_cache.temporal, *pool.mamba_cache.conv):
        states.normal_(generator=generator)
    return pool


@contextmanager
def serving(rule, size=SIZE, topk=2, **flags):
    """The dispatcher that SGLang builds under these flags, and its cache."""
    with get_context().override_server_args(**flags):
        kind = kda_backend.KDAAttnBackend if rule == "kda" else gdn_backend.GDNAttnBackend
        backend = kind.__new__(kind)
        backend.state_pool = make_pool(rule, size, topk)
        backend._model_runner = SimpleNamespace(model_config=SimpleNamespace(hf_config=None, hf_text_config=None))
        backend._mamba_chunk_size = None
        choices = selection.select_linear_attn_backends(
            launch=selection.LinearAttnLaunch.from_published(),
            model=selection.LinearAttnModelFacts(family=selection.LinearAttnFamily(rule)),
            platform=selection.LinearAttnPlatformFacts.probe(),
        )
        yield backend._create_kernel_dispatcher(choices), backend.state_pool.mamba_cache


def make_call(rule, tokens):
    """With slow decay, and q, k and v as parts of one projection."""
    channels = HEADS * (SIZE if rule == "kda" else 1)
    mixed, a, b = torch.randn(tokens, 3 * HEADS * SIZE), torch.randn(tokens, channels), torch.randn(tokens, HEADS)
    q, k, v = mixed.view(1, tokens, 3, HEADS, SIZE).unbind(2)
    gates = {"A_log": torch.rand(HEADS) - 1, "dt_bias": torch.rand(channels) - 9}
    return mixed, {"q": q, "k": k, "v": v}, {"a": a, "b": b, **gates}


def on_both(rule, run):
    """Compares what `run(dispatcher, cache)` returns, and the states that it leaves."""
    results = []
    for flags in (OURS, {}):
        with serving(rule, **flags) as (dispatcher, cache):
            results.append((run(dispatcher, cache), cache.temporal, cache.intermediate_ssm[:, :3]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@every_rule
def test_decoding(rule, gate, calls):
    mixed, vectors, gates = make_call(rule, 3)

    def run(dispatcher, cache):
        call = gates | {"ssm_states": cache.temporal[0], "cache_indices": SLOTS}
        if type(dispatcher.decode_kernel).__module__.startswith("deltarelay."):
            sizes = {"scale": SIZE**-0.5, "num_v_heads": HEADS, "head_v_dim": SIZE}
            first = dispatcher.packed_decode(mixed, **call, **gate, **sizes)
        else:  # The interpreter cannot run SGLang's packed kernels.
            first = dispatcher.decode(**vectors, **call, **gate, query_start_loc=torch.arange(4))
        return first[:, :2], dispatcher.decode(**vectors, **call, query_start_loc=torch.arange(4))[:, :2]

    on_both(rule, run)
    assert sum(map(len, calls.values())) == 3  # One at start-up.


@every_rule
@pytest.mark.parametrize("parents", [None, PARENTS], ids=["chain", "tree"])
def test_verification(rule, gate, parents, calls):
    _, vectors, gates = make_call(rule, 3 * DRAFTS)

    def run(dispatcher, cache):
        return dispatcher.target_verify(
            **vectors | gates | gate,
            ssm_states=cache.temporal[0],
            cache_indices=SLOTS,
            query_start_loc=torch.arange(4) * DRAFTS,
            intermediate_states_buffer=cache.intermediate_ssm[0],
            intermediate_state_indices=torch.tensor([2, 0, 3, 1], dtype=torch.int32),
            cache_steps=DRAFTS,
            retrieve_parent_token=parents,
        )[:, : 2 * DRAFTS]

    on_both(rule, run)
    assert [each[-1]["draft_indices"] for each in calls.values()] == [[2, 0, 3]]


@every_rule
def test_prefill_with_a_snapshot(rule, gate):
    """Against the oracle, since the interpreter cannot run SGLang's chunked kernels."""
    _, vectors, gates = make_call(rule, 150)
    a, b, bias = gates.pop("a").view(1, 150, HEADS, -1), gates.pop("b"), gates["dt_bias"].view(HEADS, -1)
    rate = gates["A_log"].exp()[:, None]
    g = -5 * torch.sigmoid(rate * (a + bias)) if gate else -rate * torch.nn.functional.softplus(a + bias)
    tokens = {name: torch.nn.functional.normalize(x, dim=3) if name != "v" else x for name, x in vectors.items()}
    tokens |= {"g": g.squeeze(3), "beta": b.sigmoid()[None]}
    snapshots, buffer = torch.zeros(3, HEADS, SIZE, SIZE), torch.empty_like(vectors["v"])
    with serving(rule, **OURS) as (dispatcher, cache):
        pool, before = cache.temporal[0], cache.temporal[0].clone()
        if rule == "kda":
            own = {"g": a, "beta": b[None], "beta_is_raw": True, "return_intermediate_states": True}
        else:
            assert dispatcher.extend_kernel.defers_prefill_gates
            assert gdn_backend.use_track_state_snapshot(dispatcher.extend_kernel)
            own = {"g": None, "beta": None, "a": a[0, :, :, 0], "b": b, "output": buffer}
        output, *others = dispatcher.extend(
            **vectors | gates | gate | own,
            ssm_states=pool,
            cache_indices=SLOTS,
            query_start_loc=torch.tensor([0, 10, 150, 150]),
            track_state=snapshots,
            track_chunk_idx=torch.tensor([-1, 2, -1], dtype=torch.int32),
        )
    assert others == [None] * (1 if rule == "kda" else 2)
    assert rule == "kda" or output is buffer
    assert not snapshots[[0, 2]].any()
    for slot, begin, end, state in (3, 0, 10, pool[3]), (1, 10, 150, pool[1]), (1, 10, 138, snapshots[1]):
        part = {name: x[:, begin:end] for name, x in tokens.items()}
        want, want_state = oracle.delta_rule(**part, initial_state=before[slot, None].mT)
        assert oracle.relative_error(output[:, begin:end], want) < FLOAT32
        assert oracle.relative_error(state.mT, want_state[0]) < FLOAT32


@pytest.mark.parametrize("rule", ["gdn", "kda"])
@pytest.mark.parametrize("tree", [False, True])
def test_the_convolution_takes_its_pool_and_scratch(rule, tree):
    x, weight, rows = (
        torch.randn(3, DRAFTS, 3 * HEADS * SIZE),
        torch.randn(3 * HEADS * SIZE, 4),
        torch.tensor([2, 0, 1]),
    )
    with get_context().override_server_args():
        caches = [make_pool(rule, topk=1 + tree).mamba_cache for _ in range(2)]
    turn = torch.Tensor.mT.__get__ if rule == "kda" else lambda x: x
    ours, theirs = ([turn(x[0][0]) for x in (each.conv, each.intermediate_conv_window)] for each in caches)
    links = {
        "retrieve_next_token": CHILDREN,
        "retrieve_next_sibling": SIBLINGS,
        "retrieve_parent_token": PARENTS.clone(),
    }
    want = causal_conv1d_update(
        x.mT,
        theirs[0],
        weight,
        activation="silu",
        conv_state_indices=SLOTS,
        intermediate_conv_window=theirs[1],
        intermediate_state_indices=rows,
        **links if tree else {},
    )
    drafts = {"draft_states": ours[1], "draft_indices": rows, "draft_parents": PARENTS if tree else None}
    got, _ = deltarelay.causal_conv1d_update(
        x, ours[0], weight=weight, activation="silu", state_indices=SLOTS, **drafts
    )
    torch.testing.assert_close(got[:2], want.mT[:2])
    assert torch.equal(ours[1], theirs[1])


def test_the_flag_is_offered():
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    flags = parser.parse_args(["--model-path", "none", "--linear-attn-backend", "deltarelay"])
    assert flags.linear_attn_backend == "deltarelay"


@pytest.mark.parametrize("rule", ["gdn", "kda"])
@pytest.mark.parametrize(
    ("flags", "ours"),
    [
        ({}, []),
        (
            OURS | {"speculative_algorithm": "NGRAM", "mamba_radix_cache_strategy": "extra_buffer"},
            ["decode", "extend", "verify"],
        ),
        (OURS | {"linear_attn_verify_backend": "triton"}, ["decode", "extend"]),
        ({"linear_attn_prefill_backend": "deltarelay"}, ["extend"]),
    ],
)
def test_it_takes_the_phases_that_chose_it(rule, flags, ours, calls):
    with serving(rule, **flags) as (dispatcher, _):
        kernels = {phase: type(getattr(dispatcher, f"{phase}_kernel")) for phase in ("decode", "extend", "verify")}
    assert [phase for phase, kernel in kernels.items() if kernel.__module__.startswith("deltarelay.")] == ours
    rehearsed = {keyword for each in calls.values() for call in each for keyword in call}
    assert ({"draft_indices", "checkpoint_offsets"} <= rehearsed) == ("speculative_algorithm" in flags)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_linear_replayssm": True}, "enable_linear_replayssm must be off"),
        ({"size": 272}, "cannot serve this model on cpu, because fused_recurrent_kda: k must have a head size"),
    ],
)
def test_what_cannot_be_served_is_refused_at_start_up(options, message):
    with pytest.raises(ValueError, match=f"deltarelay.sglang: {message}"), serving("kda", **OURS | options):
        pass


def test_another_release_is_refused(monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "1.1.0")
    with pytest.raises(ValueError, match=r"deltarelay.sglang: SGLang must be release 1\.0, got 1\.1\.0"):
        deltarelay.sglang.register()
