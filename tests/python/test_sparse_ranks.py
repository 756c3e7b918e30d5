"""The sparse ops under a context, on ranks that are threads."""

from dataclasses import replace

import pytest
import torch

import ranks
from attention_cases import assert_right
from cases import assert_same_bits, poisoned_allocations
from deltarelay import _native
from deltarelay._context import context_over
from ranks import on_contexts, on_threads
from sparse_cases import (
    GLM,
    QWEN4,
    assert_selected,
    attention,
    each_op,
    expected_attention,
    expected_loss,
    for_loss,
    gradients_of_step,
    loss,
    make_case,
    selection,
    step,
)

LAYOUTS = ["contiguous", "per_document", "zigzag", "zigzag_row"]
each_pass = pytest.mark.parametrize("name", ["selection", "attention", "loss", "dense loss"])


def on_shard(op, case, context):
    return op(case.map(lambda x: context.shard(x, 0)), cp_context=context)


def split(op, case, count, **options):
    def work(context):
        return {name: context.gather(x, 0) for name, x in on_shard(op, case, context).items()}

    with poisoned_allocations():
        return on_contexts(count, case.boundaries, work, **options)[0]


def check(name, case, count, **options):
    if name == "selection":
        got = split(selection, case, count, **options)
        assert_selected(case, {"split": got})
        assert torch.equal(got["indices"], selection(case)["indices"])
    elif name == "attention":
        assert_right({"split": split(attention, case, count, **options)}, expected_attention(case), case.model.dtype)
    else:
        case = for_loss(case, dense=name != "loss")
        assert_right({"split": split(loss, case, count, **options)}, expected_loss(case), case.model.dtype)


@each_pass
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("count", "degree"), [(1, 1), (2, 1), (3, 1), (4, 2)])
def test_every_layout(device, name, layout, count, degree):
    check(name, make_case(device, group_size=5), count, layout=layout, ulysses_degree=degree)


@each_pass
@pytest.mark.parametrize("sizes", [[0, 100, 0, 80], [5, 131, 35, 9], [1, 0, 172, 7], [7, 1, 1, 171]])
def test_empty_ranks_padding_and_groups_over_several_cuts(device, name, sizes):
    check(name, make_case(device, padding=9), 4, shard_sizes=sizes)


@each_pass
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("lengths", "count"), [([0], 2), ([2], 4), ([9, 9, 9], 3)])
def test_few_tokens_and_few_cuts(device, name, layout, lengths, count):
    check(name, make_case(device, lengths), count, layout=layout)


@each_pass
@pytest.mark.parametrize("model", [QWEN4, GLM], ids=["qwen4", "glm"])
@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_the_sizes_of_real_models(device, name, model, layout):
    lengths, budget = ([1300, 77], 256) if device == "cuda" else ([70], 32)
    check(name, make_case(device, lengths, "bf16", budget=budget, **model), 4, layout=layout)


def test_ties_break_alike_under_any_split(device):
    case = make_case(device, [300], exact=True, indexer=(1, 2))
    for layout in LAYOUTS:
        assert torch.equal(split(selection, case, 3, layout=layout)["indices"], case.tensors["indices"])


@each_pass
def test_messages_that_arrive_late(name, monkeypatch):
    monkeypatch.setattr(_native, "thread_communicators", ranks.late_communicators)
    check(name, make_case("cpu", [150], heads=(6, 6)), 5)


@each_op
def test_decodes_are_computed_everywhere_and_count_once(device, op):
    case, options = for_loss(make_case(device, [1, 9, 50])), {"layout": "per_document", "num_decodes": 2}
    check(op.__name__, case, 3, **options)
    first, *others = on_contexts(3, case.boundaries, lambda context: on_shard(op, case, context), **options)
    for other in others:
        for name, x in other.items():
            assert not x[:10].any() if name.startswith("d") else torch.equal(x[:10], first[name][:10]), name


@pytest.mark.usefixtures("compiler_on_threads")
def test_a_compiled_step(device):
    case = make_case(device, [50])
    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)

    def work(context):
        shard = case.map(lambda x: context.shard(x, 0))
        return [gradients_of_step(shard, function, cp_context=context) for function in (compiled, step)]

    with poisoned_allocations():
        for pair in on_contexts(2, case.boundaries, work):
            assert_same_bits(*pair)


def failing_on_rank_1(op, change, own_error, others_error):
    """Afterwards the context still serves."""
    case = for_loss(make_case("cpu", [40]))

    def work(communicator):
        context = context_over(communicator, torch.tensor(case.boundaries), check_calls=True)
        shard, bad = case.map(lambda x: context.shard(x, 0)), communicator.rank == 1
        with pytest.raises((ValueError, RuntimeError), match=own_error if bad else others_error):
            op(change(shard) if bad else shard, cp_context=context)
        return op(shard, cp_context=context)

    want = on_contexts(2, case.boundaries, lambda context: on_shard(op, case, context))
    for pair in zip(on_threads(2, work), want, strict=True):
        assert_same_bits(*pair)


@each_op
def test_a_wrong_shard_on_one_rank_raises_on_all(op):
    message = "q must have the 20 tokens of rank 1 in cp_context, got 19"
    failing_on_rank_1(op, lambda case: case.map(lambda x: x[1:]), message, "on rank 1")


@pytest.mark.parametrize("op", [attention, loss])
def test_a_bad_index_on_one_rank_raises_on_all(op):
    message = r"indices\[0, 0\] must be -1 or a group from 0 to 5, since the query is at position 20"
    failing_on_rank_1(op, lambda case: case.having(indices=case.tensors["indices"] * 0 + 6), message, "on rank 1")


@pytest.mark.parametrize(
    ("op", "change", "term"),
    [
        (selection, lambda case: replace(case, budget=8), "the sizes"),
        (selection, lambda case: replace(case, budget=12, group_size=2), "group_size"),
        (selection, lambda case: replace(case, budget=28, include_tail=False), "budget"),
        (selection, lambda case: replace(case, index_scale=2.0), "scale"),
        (attention, lambda case: replace(case, scale=2.0), "scale"),
        (attention, lambda case: case.having(indices=case.tensors["indices"][:, 1:]), "the sizes"),
        (loss, lambda case: replace(case, index_scale=2.0), "index_scale"),
        (loss, lambda case: for_loss(replace(case, boundaries=[0, 20]), dense=True), "the sizes"),
    ],
)
def test_ranks_that_make_different_calls_all_raise(op, change, term):
    message = f": {term}.* must be the same on every rank"
    failing_on_rank_1(op, change, message, message)
