"""The selection of keys, attention over them and the indexer's loss, on one rank."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import deltarelay
from attention_cases import assert_right
from cases import assert_same_bits, poisoned_allocations
from deltarelay import _native, indexer_loss, keep_attention, select_keys, varlen_attention
from deltarelay._cli.error_limits import FLOAT32
from sparse_cases import (
    GLM,
    QWEN4,
    attention,
    check_attention,
    check_loss,
    check_selection,
    each_check,
    each_op,
    expected_attention,
    for_loss,
    gradients_of_step,
    loss,
    make_case,
    selection,
    step,
)


@each_check
@pytest.mark.parametrize("group_size", [1, 3, 4, 16])
def test_groups_documents_and_padding(device, check, group_size):
    check(make_case(device, group_size=group_size, padding=7))


@each_check
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bf16", "weights": "bf16", "sizes": (128, 128), "indexer": (4, 64)},
        {"dtype": "fp16", "sizes": (192, 128), "heads": (3, 3)},
        {"dtype": "bf16", "sizes": (13, 7), "heads": (18, 1), "indexer": (1, 5), "weights": None},
        {"sizes": (256, 1), "heads": (1, 1), "indexer": (128, 256), "lengths": [40]},
        {"scale": -0.3, "index_scale": 0.7, "include_tail": False},
        {"group_size": 128, "budget": 256, "lengths": [530, 127]},
        {"group_size": 1, "budget": 150, "lengths": [300]},
        {"group_size": 2, "budget": 16384, "lengths": [9]},
    ],
    ids=str,
)
def test_types_sizes_and_options(device, check, options):
    check(make_case(device, **options))


@each_check
@pytest.mark.parametrize("model", [QWEN4, GLM], ids=["qwen4", "glm"])
def test_the_sizes_of_real_models(device, check, model):
    lengths, budget = ([2300, 77], 2048) if device == "cuda" else ([70], 32)
    check(make_case(device, lengths, "bf16", budget=budget, **model))


@pytest.mark.gpu
@each_check
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_qwen4_with_scattered_choices_and_boundaries_on_the_host(check, dtype):
    case = make_case("cuda", [3, 1500, 0, 517], dtype, padding=30, budget=256, **QWEN4)
    check(case, cu_seqlens=torch.tensor(case.boundaries))


@pytest.mark.parametrize(
    "options", [{}, {"indexer": (1, 2), "weights": None}, QWEN4 | {"dtype": "bf16"}, GLM | {"dtype": "bf16"}], ids=str
)
def test_of_equal_scores_the_earlier_group_wins(device, options):
    case = make_case(device, [700, 90], exact=True, **options | {"heads": (1, 1)})
    check_selection(case, exact=True)
    q = case.tensors["index_q"] * 0  # With weights of either sign, the scores are 0 and -0.
    got = selection(case.having(index_q=q))["indices"]
    assert got[699, :6].tolist() == list(range(6))


def test_a_choice_among_nan_is_valid(device):
    case = make_case(device)
    case.tensors["index_k"][::3] = torch.nan
    got = selection(case)["indices"]
    assert torch.equal(got < 0, case.tensors["indices"] < 0)
    on_host = case.having(indices=got).map(torch.Tensor.cpu)
    assert attention(on_host)["output"].isfinite().all()


@pytest.mark.parametrize("check", [check_attention, check_loss])
@pytest.mark.parametrize("options", [{}, QWEN4 | {"dtype": "bf16"}], ids=["small", "qwen4"])
def test_indices_in_any_order_with_gaps_and_empty_rows(device, check, options):
    case, generator = make_case(device, **options), torch.Generator().manual_seed(0)
    indices = case.tensors["indices"].cpu()
    indices = indices.gather(1, torch.rand(indices.shape, generator=generator).argsort())
    indices[torch.rand(indices.shape, generator=generator) < 0.3] = -1
    indices[::7] = -1
    check(case.having(indices=indices.to(device)))


def test_a_budget_of_everything_is_causal_attention(device):
    case = make_case(device, budget=132)

    def dense(q, k, v, _, cu_seqlens, group_size, **options):
        return varlen_attention(q, k, v, cu_seqlens, causal=True, **options)

    assert_right({"sparse": attention(case)}, attention(case, dense), torch.float32)


@each_check
def test_any_strides(device, check):
    def scattered(x):
        backwards = list(range(x.dim()))[::-1]
        return x.permute(backwards).repeat_interleave(2, -1).contiguous()[..., ::2].permute(backwards)

    check(make_case(device).map(scattered))


@each_check
@pytest.mark.parametrize(("lengths", "padding"), [([0], 0), ([0, 0], 3), ([2], 0), ([3, 4], 0)])
def test_few_tokens(device, check, lengths, padding):
    check(make_case(device, lengths, padding=padding))


def test_one_token(device):
    """The exact gradients of q and k are zero, so their errors count against the size of the inputs, which is 1."""
    case = make_case(device, [1])
    check_selection(case)
    check_loss(case)
    got = attention(case)
    assert max(got.pop(name).abs().max() for name in ("dq", "dk")) <= FLOAT32
    assert_right({"one token": got}, expected_attention(case), torch.float32)


@each_op
def test_the_same_bits_from_any_threads_and_at_every_call(device, op):
    case, threads, results = for_loss(make_case(device, [400, 20])), torch.get_num_threads(), []
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            with poisoned_allocations():
                results.append(op(case))
    finally:
        torch.set_num_threads(threads)
    assert_same_bits(*results)


@each_op
def test_nan_stays_in_its_document(device, op):
    case = for_loss(make_case(device, [37, 50, 41]))
    rows = torch.arange(37, 87, device=device)
    with poisoned_allocations():
        want = op(case)
        got = op(case.map(lambda x: x.index_fill(0, rows, torch.nan) if x.is_floating_point() else x))
    assert_same_bits(*({name: torch.cat([x[:37], x[87:]]) for name, x in each.items()} for each in (got, want)))


def test_the_loss_trains_only_the_indexer(device):
    case = for_loss(make_case(device, [60], weights=None)).map(lambda x: x.requires_grad_(x.is_floating_point()))
    arguments = case["index_q index_k q k row_max row_sum indices"]
    indexer_loss(*arguments, group_size=4).sum().backward()
    assert [x.grad is not None for x in arguments] == [True, True] + [False] * 5
    assert not select_keys(*arguments[:2], 8, group_size=4, return_stats=True)[1].requires_grad


@each_op
def test_autocast(device, op):
    case = for_loss(make_case(device, dtype="bf16"))
    vectors = {name: case.tensors[name].float() for name in ("q", "k", "v", "index_q", "index_k")}
    with poisoned_allocations():
        want = op(case)
        with torch.autocast(device, torch.bfloat16):
            got = op(case.having(**vectors))
    assert_same_bits({name: x.to(want[name].dtype) for name, x in got.items()}, want)


@pytest.fixture
def deterministic():
    with poisoned_allocations():
        yield


def kept_step(*tensors, **where):
    return checkpoint(step, *tensors, use_reentrant=False, context_fn=keep_attention, **where)


@pytest.mark.parametrize("function", [step, kept_step])
@pytest.mark.usefixtures("deterministic")
def test_a_step_compiles_to_one_graph(device, function):
    case = make_case(device)
    want = gradients_of_step(case)
    torch.compiler.reset()
    assert_same_bits(gradients_of_step(case, torch.compile(function, backend="aot_eager", fullgraph=True)), want)


@pytest.mark.usefixtures("deterministic")
def test_a_checkpoint_keeps_the_choice_and_the_output(device, monkeypatch):
    case, calls = make_case(device), []
    want = gradients_of_step(case)
    for name in ("select_keys", "sparse_attention_forward"):
        native = getattr(_native, name)
        monkeypatch.setattr(_native, name, lambda *given, native=native: calls.append(native) or native(*given))
    assert_same_bits(gradients_of_step(case, kept_step), want)
    assert len(calls) == 2


@pytest.mark.parametrize("op", [attention, loss])
@pytest.mark.parametrize(
    ("token", "index", "message"),
    [
        (8, 1, r"indices\[8, 1\] must be -1 or a group from 0 to 0, since the query is at position 3 .*, got 1"),
        (40, -2, r"indices\[40, 1\] must be -1 or a group from 0 to 8, .* got -2"),
        (170, 2**31 - 1, r"indices\[170, 1\] must be -1 or a group from 0 to 8, .* got 2147483647"),
        (9, 0, r"indices\[9\] must name each group at most once, got 0 again in column 1"),
    ],
)
def test_the_host_refuses_an_index_that_its_query_cannot_see(op, token, index, message):
    case = for_loss(make_case("cpu"))
    case.tensors["indices"][token, 1] = index
    with pytest.raises(ValueError, match=message):
        op(case)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, QWEN4 | {"dtype": "bf16"}], ids=["small", "qwen4"])
def test_on_a_gpu_such_an_index_chooses_nothing(options):
    case = make_case("cuda", **options)
    indices = case.tensors["indices"]
    outside = torch.tensor([2**31 - 1, -(2**31), 33, -2, 2**29, 1000, 2**30], dtype=torch.int32, device="cuda")
    got = attention(case.having(indices=torch.where(indices < 0, outside, indices)))
    assert_right({"outside": got}, expected_attention(case), case.model.dtype)


def test_the_indices_of_padding_are_not_read(device):
    case = make_case(device, padding=3)
    case.tensors["indices"][-3:] = 10**9
    check_attention(case)


ROWS, KEYS, STATISTIC = torch.ones(8, 2, 4), torch.ones(8, 4), torch.ones(8, 2)
NONE = torch.full((8, 1), -1, dtype=torch.int32)
GOOD = {
    "select_keys": {"q": ROWS, "k": KEYS, "budget": 4},
    "sparse_attention": {"q": ROWS, "k": ROWS, "v": ROWS, "indices": NONE},
    "indexer_loss": {
        "index_q": ROWS,
        "index_k": KEYS,
        "q": ROWS,
        "k": ROWS,
        "row_max": STATISTIC,
        "row_sum": STATISTIC,
    },
}


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("select_keys", {"q": KEYS}, r"q must have shape \[T, HI, DI\], got \[8, 4\]"),
        ("select_keys", {"q": torch.ones(8, 129, 4)}, "q must have at most 128 heads, got 129"),
        ("select_keys", {"k": KEYS[:2]}, r"k must have shape \[T, DI\] = \[8, 4\], got \[2, 4\]"),
        ("select_keys", {"k": KEYS.half()}, "k must be float32 like q, got float16"),
        ("select_keys", {"weights": KEYS}, r"weights must have shape \[T, HI\] = \[8, 2\]"),
        ("select_keys", {"budget": 0}, "budget must be a positive multiple of group_size = 1, got 0"),
        ("select_keys", {"group_size": 3}, "budget must be a positive multiple of group_size = 3, got 4"),
        ("select_keys", {"budget": 8193}, "budget must have at most 8192 groups, got 8193"),
        ("select_keys", {"budget": None}, "budget must be an integer, got NoneType"),
        ("select_keys", {"scale": -1}, "scale must be positive and finite, got -1"),
        ("select_keys", {"cu_seqlens": torch.tensor([0, 9])}, "cu_seqlens must end within the 8 tokens of q, got 9"),
        ("sparse_attention", {"group_size": 129}, "group_size must be from 1 to 128, got 129"),
        ("sparse_attention", {"group_size": 2.0}, "group_size must be an integer, got float"),
        ("sparse_attention", {"k": ROWS[:4]}, r"k must have shape \[T, HK, D\] = \[8, 2, 4\]"),
        ("sparse_attention", {"q": torch.ones(8, 3, 4)}, "q must have a multiple of the 2 heads of k, got 3"),
        ("sparse_attention", {"v": torch.ones(8, 2, 257)}, "v must have a head size from 1 to 256, got 257"),
        ("sparse_attention", {"v": None}, "v must be a tensor, got none"),
        ("sparse_attention", {"indices": None}, "indices must be a tensor, got none"),
        ("sparse_attention", {"indices": NONE.long()}, "indices must be int32, got int64"),
        ("sparse_attention", {"indices": NONE[:, :0]}, "indices must have from 1 to 8193 columns, got 0"),
        ("sparse_attention", {"scale": float("nan")}, "scale must be finite"),
        ("indexer_loss", {"index_q": None}, "index_q must be a tensor, got none"),
        ("indexer_loss", {"q": ROWS[:4], "k": ROWS[:4]}, r"q must have shape \[T, H, D\] = \[8, 2, 4\]"),
        ("indexer_loss", {"q": ROWS.half(), "k": ROWS.half()}, "q must be float32 like index_q, got float16"),
        ("indexer_loss", {"row_sum": KEYS}, r"row_sum must have shape \[T, H\] = \[8, 2\]"),
        ("indexer_loss", {"index_scale": 0}, "index_scale must be positive and finite, got 0"),
    ],
)
def test_bad_input(op, change, message):
    with pytest.raises((ValueError, TypeError), match=f"^{op}: {message}"):
        getattr(deltarelay, op)(**GOOD[op] | change)
