import re
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from attention_cases import actual, assert_right, check, expected, make_case
from cases import DTYPES, assert_same_bits, on_every_kernel
from deltarelay import merge_attention, varlen_attention
from deltarelay._split import ALONE

QUERIES = [0, 1, 63, 200, 0, 65, 130, 5, 64]
KEYS = [3, 70, 63, 129, 0, 300, 1, 0, 64]
BANDS = {
    "full": {},
    "causal": {"causal": True},
    "window": {"window": (40, 7)},
    "causal_window": {"causal": True, "window": (100, 50)},
    "only_left": {"window": (3, None)},
    "ahead": {"window": (-2, 90)},
    "behind": {"window": (150, -70)},
    "nothing": {"window": (-3, 2)},
    "far": {"window": (2**62, 2**40)},
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [False, True])
def test_1024_tokens(device, causal, dtype):
    check(make_case(device, [1024], heads=(2, 1), dtype=dtype, causal=causal), cu_seqlens_q=None, cu_seqlens_k=None)


@pytest.mark.parametrize("dtype", ["float32", "bf16"])
@pytest.mark.parametrize("bottom_right", [False, True])
@pytest.mark.parametrize("band", BANDS)
def test_bands_on_packed_documents(device, band, bottom_right, dtype):
    check(make_case(device, QUERIES, KEYS, (2, 1), dtype=dtype, padding=70, bottom_right=bottom_right, **BANDS[band]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", [(1, 3), (20, 33), (64, 64), (96, 80), (64, 128), (192, 128), (72, 250), (256, 256)])
def test_head_sizes(device, sizes, dtype):
    check(make_case(device, [150, 333], [270, 301], (3, 1), sizes, dtype, padding=3, causal=True))


@pytest.mark.parametrize("heads", [(1, 1), (3, 3), (6, 2), (16, 1)])
def test_grouped_heads(device, heads):
    check(make_case(device, [140, 30], heads=heads, causal=True))


@pytest.mark.parametrize("scale", [1.0, 0.0, -0.3, 1e-3])
@pytest.mark.parametrize("dtype", ["float32", "bf16"])
def test_scales(device, scale, dtype):
    check(make_case(device, [200], sizes=(32, 32), dtype=dtype, causal=True, scale=scale))


def test_scores_far_from_zero_that_keep_growing(device):
    case = make_case(device, [400], heads=(2, 1), causal=True)
    case.inputs["q"][:, 0, 0], case.inputs["q"][:, 1, 0] = 8, -8
    case.inputs["k"][:, 0, 0] = torch.linspace(150, 200, 400, device=device)
    want = expected(case)
    assert want["row_max"][:, 0].min() > 100 > -100 > want["row_max"][:, 1].max()
    del want["dq"]  # Its terms cancel along the planted channel.
    runs = on_every_kernel(device, lambda: {name: got for name, got in actual(case).items() if name in want})
    assert_right(runs, want, torch.bfloat16, torch.bfloat16)  # At this size, a float32 score's last place is 2e-5.


@pytest.mark.parametrize("dtype", ["float32", "bf16"])
@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize("band", ["full", "window"])
def test_explicit_masks(device, band, per_head, dtype):
    case = make_case(device, [100, 150], [210, 90], dtype=dtype, padding=2, **BANDS[band])
    mask = torch.rand(4, 302, 252, generator=torch.Generator().manual_seed(0)).mT.to(device) < 0.4
    mask[:, 7], mask[:, :, 64:140] = False, False
    case.options["mask"] = mask if per_head else mask[1].contiguous()
    check(case)


@pytest.mark.parametrize(("queries", "keys"), [([0], [0]), ([5], [0]), ([0], [5]), ([], [])])
@pytest.mark.parametrize("padding", [0, 3])
def test_no_tokens(device, queries, keys, padding):
    for got in check(make_case(device, queries, keys, padding=padding)).values():
        assert got["row_max"].isneginf().all()


def test_many_short_documents(device):
    check(make_case(device, [2, 1, 3] * 200, heads=(2, 1), sizes=(64, 64), causal=True))


def test_boundaries_on_the_host_as_int32_and_for_both_sides(device):
    case = make_case(device, QUERIES, padding=9, causal=True)
    check(case, cu_seqlens_q=torch.tensor(case.query_boundaries, dtype=torch.int32), cu_seqlens_k=None)


@pytest.mark.parametrize(
    "relaid",
    [
        lambda x: x.permute(2, 1, 0).contiguous().permute(2, 1, 0),
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: torch.cat([x * torch.nan, x, x * torch.nan], -1)[..., x.shape[-1] : 2 * x.shape[-1]],
        lambda x: torch.nn.functional.pad(x, (1, 2), value=torch.nan)[..., 1:-2],
        lambda x: x[:, :1].expand(x.shape),
    ],
    ids=["channels_first", "heads_first", "a_slice_of_a_projection", "unaligned", "repeated_heads"],
)
def test_any_strides(device, relaid):
    case = make_case(device, [70, 131], causal=True)
    inputs = {name: relaid(tensor) for name, tensor in case.inputs.items()}
    check(replace(case, inputs=inputs, grad_output=relaid(case.grad_output)))


def test_the_gradient_of_a_sum(device):
    case = make_case(device, [90])
    check(replace(case, grad_output=case.grad_output.new_ones(()).expand(case.grad_output.shape)))


@pytest.mark.parametrize("sizes", [(128, 128), (256, 256)])
def test_a_document_of_nan_spoils_no_other(device, sizes):
    case = make_case(device, [150, 20, 150], sizes=sizes)
    clean = on_every_kernel(device, lambda: actual(case))
    for tensor in (*case.inputs.values(), case.grad_output):
        tensor[150:170] = torch.nan
    for label, spoiled in on_every_kernel(device, lambda: actual(case)).items():
        assert spoiled["output"][150:170].isnan().all()
        for rows in (slice(150), slice(170, None)):
            assert_same_bits(*({name: got[rows] for name, got in run.items()} for run in (spoiled, clean[label])))


def test_threads_change_no_bit():
    case = make_case("cpu", [1100, 70], [1300, 70], (2, 1), (32, 16), "float32", window=(700, 0))
    before, runs = torch.get_num_threads(), {}
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            runs[threads] = actual(case)
    finally:
        torch.set_num_threads(before)
    assert_right(runs, expected(case), torch.float32)
    for run in runs.values():
        assert_same_bits(run, runs[1])


def test_statistics_carry_no_gradient(device):
    q, k, v = (tensor.requires_grad_() for tensor in make_case(device, [9]).inputs.values())
    output, row_max, row_sum = varlen_attention(q, k, v, return_stats=True)
    assert (output.requires_grad, row_max.requires_grad, row_sum.requires_grad) == (True, False, False)
    assert torch.equal(varlen_attention(q, k, v), output)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(output.sum(), q, create_graph=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_parts_merge_into_the_whole(device, dtype):
    case = make_case(device, [100], [100], sizes=(64, 40), dtype=dtype, window=(30, -5))
    q, k, v = case.inputs.values()
    parts = [
        varlen_attention(q, k[a:b], v[a:b], window=(30 + a, -5 - a), bottom_right=False, return_stats=True)
        for a, b in pairwise([0, 0, 20, 21, 70, 100])
    ]
    names = "output", "row_max", "row_sum"
    runs = on_every_kernel(device, lambda: dict(zip(names, merge_attention(parts), strict=True)))
    assert_right(runs, expected(case), q.dtype)
    assert all(run["output"].dtype == q.dtype for run in runs.values())
    assert all(got is given for got, given in zip(merge_attention(parts[:1]), parts[0], strict=True))


def test_operators_are_registered_rightly(device):
    case = make_case(device, [20, 13], sizes=(16, 24), dtype="float32")
    leaves = [tensor.requires_grad_() for tensor in case.inputs.values()]
    arguments = (*leaves, *case.cu_seqlens().values(), None, True, 5, None, True, None, *ALONE)
    torch.library.opcheck(torch.ops.deltarelay.attention, arguments)
    part = [tensor.detach() for tensor in torch.ops.deltarelay.attention(*arguments)]
    torch.library.opcheck(torch.ops.deltarelay.merge_attention, (*part, *(each.clone() for each in part), True))


def test_compiles_as_one_graph(device):
    compiled = torch.compile(varlen_attention, backend="aot_eager", fullgraph=True)
    for lengths, left in (([20, 13], 5), ([7, 30, 2], 9)):
        case = make_case(device, lengths, sizes=(16, 24), causal=True, window=(left, None))
        assert_same_bits(actual(case, compiled), actual(case))


def tokens(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": tokens(1, 6, 4, 8)}, ValueError, "q must have shape [Tq, H, D], got [1, 6, 4, 8]"),
        ({"q": None}, TypeError, "q must be a tensor, got none"),
        ({"q": tokens(6, 4, 8, dtype=torch.float64)}, TypeError, "q must be float32, bfloat16 or float16, got float64"),
        ({"q": tokens(6, 3, 8)}, ValueError, "q must have a multiple of the 2 heads of k, got 3"),
        ({"q": tokens(6, 0, 8)}, ValueError, "q must have from 1 to 65536 heads, got 0"),
        ({"k": tokens(6, 2, 9)}, ValueError, "k must have shape [Tk, HK, D] = [6, 2, 8], got [6, 2, 9]"),
        ({"v": tokens(5, 2, 8)}, ValueError, "v must have shape [Tk, HK, DV] = [6, 2, 8], got [5, 2, 8]"),
        ({"v": tokens(6, 2, 257)}, ValueError, "v must have a head size from 1 to 256, got 257"),
        ({"v": tokens(6, 2, 8, dtype=torch.half)}, TypeError, "v must be float32 like q, got float16"),
        ({"cu_seqlens_q": torch.tensor([0, 7])}, ValueError, "cu_seqlens_q must end within the 6 tokens of q, got 7"),
        ({"cu_seqlens_q": torch.tensor([0, 4, 2])}, ValueError, "cu_seqlens_q must never decrease, got 2 after 4"),
        ({"cu_seqlens_k": torch.tensor([0, 6])}, ValueError, "cu_seqlens_k must come with cu_seqlens_q"),
        (
            {"cu_seqlens_q": torch.tensor([0, 6]), "cu_seqlens_k": torch.tensor([0, 2, 6])},
            ValueError,
            "cu_seqlens_k must have shape [N + 1] = [2], got [3]",
        ),
        (
            {"q": tokens(4, 4, 8), "cu_seqlens_q": torch.tensor([0, 4])},
            ValueError,
            "cu_seqlens_k must be given where q has 4 tokens and k has 6",
        ),
        ({"mask": tokens(6, 6)}, TypeError, "mask must be bool, got float32"),
        ({"mask": tokens(6, 5, dtype=torch.bool)}, ValueError, "mask must have shape [Tq, Tk] = [6, 6], got [6, 5]"),
        ({"mask": tokens(2, 6, 6, dtype=torch.bool)}, ValueError, "mask must have shape [H, Tq, Tk] = [4, 6, 6]"),
        ({"window": 5}, TypeError, "window must be a pair (left, right), got 5"),
        ({"window": (1.5, 0)}, TypeError, "window must hold integers or None, got (1.5, 0)"),
        ({"causal": "yes"}, TypeError, "causal must be a bool, got str"),
        ({"scale": torch.tensor(0.5, requires_grad=True)}, TypeError, "scale must be a constant"),
        ({"scale": torch.inf}, ValueError, "scale must be finite, got inf"),
        ({"cp_context": object()}, TypeError, "cp_context must come from"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=re.escape(f"varlen_attention: {message}")):
        varlen_attention(**{"q": tokens(6, 4, 8), "k": tokens(6, 2, 8), "v": tokens(6, 2, 8)} | changes)


PART = tokens(6, 4, 8), tokens(6, 4), tokens(6, 4)


@pytest.mark.parametrize(
    ("parts", "error", "message"),
    [
        ([], ValueError, "parts must be a list of one or more results, got a list of 0"),
        (PART, TypeError, "each part must be (output, row_max, row_sum), got a Tensor"),
        ([PART, (tokens(6, 4, 9), *PART[1:])], ValueError, "the next output must have shape [Tq, H, DV] = [6, 4, 8]"),
        ([PART, (*PART[:2], PART[2].half())], TypeError, "the next row_sum must be float32, got float16"),
        ([PART, (tokens(6, 4, 8).requires_grad_(), *PART[1:])], ValueError, "parts must be detached"),
    ],
)
def test_bad_parts(parts, error, message):
    with pytest.raises(error, match=re.escape(f"merge_attention: {message}")):
        merge_attention(parts)
