"""Softmax attention under a context, on ranks that are threads."""

from dataclasses import replace

import pytest
import torch

from attention_cases import actual, assert_right, expected, make_case, whole
from cases import on_every_kernel, poisoned_allocations
from deltarelay import varlen_attention
from deltarelay._context import context_over
from ranks import on_contexts, on_threads

LAYOUTS = ["contiguous", "per_document", "zigzag", "zigzag_row"]
METHODS = ["allgather", "ring"]
LENGTHS = [0, 5, 131, 0, 1, 34]
BANDS = [
    {},
    {"causal": True},
    {"causal": True, "window": (20, None)},
    {"window": (7, 40)},
    {"window": (0, None)},
    {"window": (60, -45)},
    {"window": (-50, 70), "bottom_right": False},
    {"window": (-3, 1)},
]


def small_case(device, lengths=LENGTHS, **options):
    return make_case(device, lengths, **{"sizes": (16, 24), "dtype": "float32"} | options)


def split(case, ranks, **options):
    return on_contexts(ranks, case.query_boundaries, lambda context: whole(case, context), **options)[0]


def check(case, ranks, **options):
    with poisoned_allocations():
        runs = {method: split(case, ranks, attention_method=method, **options) for method in METHODS}
    assert_right(runs, expected(case), case.grad_output.dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("ranks", "degree"), [(2, 1), (3, 1), (4, 1), (4, 2), (4, 4)])
def test_every_band(device, layout, ranks, degree):
    for band in BANDS:
        check(small_case(device, **band), ranks, layout=layout, ulysses_degree=degree)


@pytest.mark.parametrize(("heads", "degree"), [((4, 1), 2), ((8, 4), 2), ((6, 2), 3), ((12, 3), 2)])
def test_key_heads_are_repeated_where_ranks_share_them(device, heads, degree):
    check(small_case(device, heads=heads, causal=True), 2 * degree, ulysses_degree=degree)


@pytest.mark.parametrize(("dtype", "sizes"), [("bf16", (128, 128)), ("fp16", (192, 128)), ("bf16", (13, 7))])
@pytest.mark.parametrize("options", [{}, {"layout": "zigzag", "ulysses_degree": 2}, {"ulysses_degree": 4}], ids=str)
def test_16_bit_types_keep_the_limits_of_one_rank(device, dtype, sizes, options):
    case = make_case(device, [1100, 31] if device == "cuda" else [150, 31], dtype=dtype, sizes=sizes, causal=True)
    check(case, 4, **options)


def test_every_kernel_on_more_rows_than_one_sum_takes(device):
    case = small_case(device, [1201], heads=(2, 1), dtype="bf16", sizes=(16, 16), causal=True)
    runs = on_every_kernel(case.device, lambda: split(case, 2, attention_method="ring"))
    assert_right(runs, expected(case), torch.bfloat16)


@pytest.mark.gpu
def test_a_long_document_in_any_order_of_sums():
    """Long enough for Hopper's backward of one pass. The oracle would not fit, so one rank in float32 stands for it."""
    case = make_case("cuda", [32001], heads=(2, 1), causal=True)
    runs = {method: split(case, 2, attention_method=method) for method in METHODS}
    wide = replace(
        case, inputs={name: x.float() for name, x in case.inputs.items()}, grad_output=case.grad_output.float()
    )
    assert_right(runs, actual(wide), torch.bfloat16, statistics_dtype=torch.bfloat16)


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("sizes", [[0, 100, 0, 80], [5, 131, 35, 9], [1, 0, 172, 7]])
def test_empty_ranks_padding_and_cuts_on_boundaries(device, sizes, degree):
    check(small_case(device, padding=9, causal=True), 4, shard_sizes=sizes, ulysses_degree=degree)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("lengths", "ranks"), [([0], 2), ([2], 4), ([9, 9, 9], 3), ([40, 3], 1)])
def test_few_tokens_and_few_cuts(device, layout, lengths, ranks):
    check(small_case(device, lengths, causal=True), ranks, layout=layout)


def test_decodes_are_computed_everywhere_and_count_once(device):
    case, options = small_case(device, [1, 3, 50], causal=True), {"layout": "per_document", "num_decodes": 2}
    check(case, 3, **options)
    first, *others = on_contexts(
        3, case.query_boundaries, lambda each: actual(case.shard(each), cp_context=each), **options
    )
    for other in others:
        assert torch.equal(other["output"][:4], first["output"][:4])
        assert not any(other[name][:4].any() for name in ("dq", "dk", "dv"))


def test_one_context_serves_several_bands_and_any_strides(device):
    cases = [small_case(device, **band) for band in BANDS[:3]]
    for case in cases:
        case.inputs = {name: x.permute(2, 1, 0).contiguous().permute(2, 1, 0) for name, x in case.inputs.items()}
    results = on_contexts(3, cases[0].query_boundaries, lambda context: [whole(case, context) for case in cases])
    for case, result in zip(cases, results[0], strict=True):
        assert_right({"split": result}, expected(case), torch.float32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": torch.ones(4, 4, dtype=torch.bool)}, "mask must be absent under cp_context"),
        ({"cu_seqlens_k": torch.tensor([0, 8])}, "cu_seqlens_k must be absent under cp_context"),
        ({"q": torch.ones(8, 2, 8)}, "q must have the 4 tokens of rank 1 in cp_context, got 8"),
        ({"q": torch.ones(4, 3, 8)}, "q must have a multiple of ulysses_degree = 2 heads, got 3"),
        ({"window": 3}, "window must be a pair"),
    ],
)
def test_bad_input_on_one_rank_raises_on_all(change, message):
    good = {"q": torch.ones(4, 2, 8), "k": torch.ones(4, 1, 8), "v": torch.ones(4, 1, 8)}

    def work(communicator):
        context = context_over(communicator, torch.tensor([0, 8]), ulysses_degree=2, check_calls=True)
        bad = communicator.rank == 1
        with pytest.raises((ValueError, TypeError) if bad else RuntimeError, match=message if bad else "on rank 1"):
            varlen_attention(**good | (change if bad else {}), cp_context=context)
        with pytest.raises(RuntimeError, match="must be the same on every rank"):
            varlen_attention(**good, causal=bad, cp_context=context)
        return varlen_attention(**good, cp_context=context)

    assert all(torch.allclose(output, torch.ones(4, 2, 8)) for output in on_threads(2, work))


def test_an_unknown_method_is_refused():
    with pytest.raises(ValueError, match="attention_method must be 'auto', 'allgather' or 'ring', got 'star'"):
        on_contexts(2, [0, 8], id, attention_method="star")
