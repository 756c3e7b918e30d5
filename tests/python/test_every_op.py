"""Kinds of input that have broken other implementations, in every op that they apply to."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from calls import DIMS, OPS, RECURRENCES, TRAINING, actual, assert_right, check, expected, make_call, on_every_kernel
from cases import assert_same_bits, fuse_beta, fuse_gate, on_first_axis, with_extreme_gate
from ranks import whole


def each(ops, but=()):
    return pytest.mark.parametrize("op", [op for op in ops if not op.endswith(but)])


# test_edge_cases.py asks more of the chunked recurrences.
CHUNKED = ("gdn-training", "kda-training")


def repeated(call, copies):
    """Its documents again and again."""
    tokens = call.boundaries[-1]
    boundaries = [0, *(copy * tokens + end for copy in range(copies) for end in call.boundaries[1:])]
    return replace(call.with_tensors(partial(tiled, copies)), boundaries=boundaries)


def tiled(copies, name, x):
    return x.repeat([copies if dim == DIMS.get(name) else 1 for dim in range(x.dim())])


def last_document(call):
    count = len(call.boundaries) - 1
    return {name: x.clone() for name, x in call.part(actual(call), count - 1, count).items()}


@each(OPS)
@pytest.mark.parametrize("lengths", [[27], [3] * 9], ids=["one_document", "nine"])
@pytest.mark.usefixtures("much_memory")
def test_strides_that_reach_past_2_to_the_31(device, op, lengths):
    """Along tokens, heads or channels, and the rows of a batch. The host backs only the pages that are written."""
    call = make_call(device, op, lengths, heads=(3, 3))
    call = call.with_tensors(lambda name, x: x.bfloat16() if name == "g" else x)
    want, memory = expected(call), call.values.new_empty(2**31 + 2**28)

    def spread(dim, name, x):
        if DIMS.get(name) != 1:
            return x
        strides = list(x.movedim(dim, 0).contiguous().movedim(0, dim).stride())
        strides[dim] = 2**31 // (x.shape[dim] - (3 if dim == 1 else 1)) // 8 * 8 + 8
        return memory.as_strided(x.shape, strides, 2**14 * list(call.tensors).index(name)).copy_(x)

    for dim in (1, 2):
        assert_right(call, on_every_kernel(call.with_tensors(partial(spread, dim))), want)
    if call.mixer != "attention":
        assert_right(call, on_every_kernel(replace(call.with_tensors(partial(spread, 1)), dense=True)), want)


# On the host the next two keep their form, at a size that takes no gigabytes.
at_full_size_on_a_gpu = pytest.mark.parametrize(
    ("device", "heads", "elements"),
    [("cpu", 1, 2**14), pytest.param("cuda", 32, 2**31, marks=[pytest.mark.gpu, pytest.mark.large])],
)


@each(OPS, but=("gdn-training", "prefill"))
@at_full_size_on_a_gpu
@pytest.mark.usefixtures("much_memory")
def test_a_document_that_starts_past_2_to_the_31_elements(device, op, heads, elements):
    others = {"attention": {"window": (100, 0)}, "convolution": {}}.get(op.split("-")[0], {"regime": "typical"})
    call = make_call(device, op, [64], heads=(heads, heads), states=False, **others)
    call.tensors.pop("grad_final_state", None)
    if call.phase == "transitions":
        call.options["chunk_size"] = 2**18
    same_as_k = {"q", "v", "grad_output"} & call.tensors.keys() if op in RECURRENCES else set()  # This saves 12 GiB.
    call = call.with_tensors(lambda name, x: call.tensors["k"] if name in same_as_k else x.bfloat16())
    want = call.part(expected(call), 0, 1)

    start = elements // (heads * 128)
    tensors = {name: tiled(start // 64 + 1, name, x) for name, x in call.tensors.items() if name not in same_as_k}
    tensors |= dict.fromkeys(same_as_k, tensors.get("k"))
    long = replace(call, tensors=tensors, boundaries=[0, start, start + 64])

    def compute(call):
        torch.cuda.empty_cache()
        return last_document(call)

    assert_right(call, on_every_kernel(long, compute), want)


@each(OPS, but=("attention-training", *(op for op in RECURRENCES if op.startswith("kda"))))
@at_full_size_on_a_gpu
@pytest.mark.usefixtures("much_memory")
def test_a_state_that_starts_past_2_to_the_31_elements(device, op, heads, elements):
    call = make_call(device, op, [1], heads=(heads, heads))
    want = call.part(expected(call), 0, 1)
    state = want["final_state" if "final_state" in want else "M"]
    assert_right(call, on_every_kernel(repeated(call, elements // state.numel() + 1), last_document), want)


@each(OPS, but=CHUNKED)
@pytest.mark.parametrize(("documents", "heads"), [(2048, 32), (65_600, 1)])
def test_more_documents_than_a_grid_dimension(device, op, documents, heads):
    """The host has no grid, and takes a sixteenth."""
    copies = documents // (32 if device == "cuda" else 512)
    call = make_call(device, op, [1] * 32, heads=(heads, heads), sizes=(16, 16))
    want = {
        name: tiled(copies, name, x.to(device)) if name in DIMS else copies * x for name, x in expected(call).items()
    }
    assert_right(call, on_every_kernel(repeated(call, copies)), want)


@each(OPS, but=CHUNKED)
@pytest.mark.parametrize(("lengths", "padding"), [([0, 5, 0], 0), ([0], 0), ([0], 7)], ids=str)
def test_empty_documents_pass_their_state_through(device, op, lengths, padding):
    call = make_call(device, op, lengths, padding=padding)
    want = expected(call)
    for got in check(call).values():
        for name in (name for name in got if DIMS.get(name) == 0):
            assert torch.equal(got[name][::2].cpu(), want[name][::2].float()), name


@each(OPS, but=CHUNKED)
def test_padding_is_written_as_zero_and_never_read(device, op):
    call = make_call(device, op, [100], padding=28)
    for name, x in call.tensors.items():
        if DIMS.get(name) == 1:
            x[:, 100:] = torch.nan
    for got in check(call).values():
        assert not any(x[:, 100:].any() for name, x in got.items() if DIMS.get(name) == 1 and name != "row_max")


@each(OPS, but=CHUNKED)
@pytest.mark.parametrize("tokens", [1, 63, 64, 65])
def test_nothing_is_read_past_the_last_token(device, op, tokens):
    def before_nan(_, x):
        return x.new_full([x.numel() + 65536], torch.nan)[: x.numel()].view(x.shape).copy_(x)

    check(make_call(device, op, [tokens], heads=(1, 1)).with_tensors(before_nan))


@each(RECURRENCES, but=("training", "prefill"))
@pytest.mark.parametrize("gate", ["minus_5", "alternating", "minus_infinity"])
def test_extreme_gates(device, op, gate):
    check(make_call(device, op, [64, 3], regime="steep", changes=[partial(with_extreme_gate, gate=gate)]))


@each(RECURRENCES, but="training")
def test_parallel_keys(device, op):
    """Where the op can normalise them they have length 10, which would blow the state up if it did not."""
    serves = op.endswith(("decoding", "prefill"))
    call = make_call(
        device, op, [64], states=False, regime="repeated", changes=[partial(on_first_axis, length=10 if serves else 1)]
    )
    if serves:
        call.options["use_qk_l2norm_in_kernel"] = True
        runs = on_every_kernel(call, lambda call: {"output": actual(call)["output"]})
        assert_right(call, runs, {"output": call.values})
    else:
        del call.options["scale"]
        check(call)


@each(OPS, but=(*CHUNKED, "transitions"))
def test_nothing_leaks_into_the_next_document(device, op):
    call = make_call(device, op, [1, 1], states=False)
    call.values[:, 1] = 0
    for got in on_every_kernel(call).values():
        name = "S" if "S" in got else "output"
        assert call.part(got, 0, 1)[name].any()
        assert not call.part(got, 1, 2)[name].any()


@each(TRAINING, but=CHUNKED)
def test_a_loss_on_one_rank_alone(device, op):
    call = make_call(device, op, [2, 6], dtype="float32")
    call.tensors["grad_output"][:, :6] = 0
    assert_right(call, {"split": whole(actual, call, 4)}, expected(call))


@each(OPS, but=(*CHUNKED, "prefill", "transitions", "attention-training"))
def test_the_same_call_gives_the_same_bits(device, op):
    heads, copies, runs = (64, 64, 100) if device == "cuda" else (2, 2, 3)
    call = make_call(device, op, [64], heads=(heads, heads), dtype="fp16", states=False)
    call.tensors.pop("grad_final_state", None)
    if "g" in call.tensors:
        call.tensors["g"].zero_()
    call = repeated(call, copies)
    if call.phase != "decoding":
        call.boundaries = [0, 64 * copies]
    cu_seqlens = torch.tensor(call.boundaries, device=device)

    def repeat(call):
        first, agreements = actual(call, cu_seqlens=cu_seqlens), []
        for _ in range(runs):
            agreements += [(x == first[name]).all() for name, x in actual(call, cu_seqlens=cu_seqlens).items()]
        return torch.stack(agreements).all().item()

    assert all(on_every_kernel(call, repeat).values())


@each(RECURRENCES)
def test_decay_passed_where_its_log_belongs(device, op):
    call = make_call(device, op, [10], sizes=(8, 8), padding=2)
    call.tensors["g"][:, 10:], call.options["check_values"] = 1, True
    actual(call)
    for name, change, message in (
        ("g", torch.exp, "the decay itself was passed instead of its log"),
        ("g", torch.log, "g must hold numbers, got NaN at token 0"),
        ("beta", torch.logit, "it has not been through its sigmoid"),
    ):
        with pytest.raises(ValueError, match=message):
            actual(replace(call, tensors=call.tensors | {name: change(call.tensors[name])}))
    with pytest.raises(ValueError, match="cu_seqlens must start at 0"):
        actual(replace(call, boundaries=[1, 10]))


def test_the_check_of_values_passes_raw_gates_and_the_padding_of_a_shard(device):
    call = make_call(device, "kda-training", [10], sizes=(64, 8), padding=9, changes=[fuse_gate, fuse_beta])
    call.tensors["g"][:, 10:], call.options["check_values"] = torch.nan, True
    assert call.tensors["g"][:, :10].max() > 0 > call.tensors["beta"].min()
    assert whole(actual, call, 3, shard_sizes=[4, 10, 5])["output"].isfinite().all()


@pytest.mark.gpu
@each(RECURRENCES, but=("training", "prefill", "transitions"))
def test_a_graph_replays_with_new_boundaries(op):
    """The other ops' own tests do the same."""

    def capture_and_replay(call):
        cu_seqlens, graph = torch.tensor(call.boundaries, device="cuda"), torch.cuda.CUDAGraph()
        actual(call, cu_seqlens=cu_seqlens)
        with torch.cuda.graph(graph):
            replayed = actual(call, cu_seqlens=cu_seqlens)
        cu_seqlens[1] = 1
        graph.replay()
        assert_same_bits(replayed, actual(call, cu_seqlens=cu_seqlens))

    on_every_kernel(make_call("cuda", op, [64, 64]), capture_and_replay)


@pytest.mark.gpu
@each(TRAINING)
def test_a_graph_keeps_boundaries_that_came_from_the_host(op):
    def capture_and_replay(call):
        cu_seqlens, graph = torch.tensor(call.boundaries), torch.cuda.CUDAGraph()
        want = actual(call, cu_seqlens=cu_seqlens)
        with torch.cuda.graph(graph):
            replayed = actual(call, cu_seqlens=cu_seqlens)
        cu_seqlens[1] = 1
        actual(call, cu_seqlens=cu_seqlens)  # Reuses the host memory of the captured call.
        graph.replay()
        assert_same_bits(replayed, want)

    on_every_kernel(make_call("cuda", op, [64, 64]), capture_and_replay)
