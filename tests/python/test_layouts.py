"""Layouts that cut every document, dense batches, split heads and prefill."""

import warnings
from dataclasses import replace

import pytest
import torch

import convolution_cases
from cases import (
    OPS,
    TOKEN_INPUTS,
    actual,
    assert_within_limits,
    expected,
    fuse_gate,
    fuse_norm,
    make_case,
    poisoned_allocations,
)
from deltarelay import causal_conv1d
from deltarelay._context import context_over
from ranks import METHODS, on_threads, whole

LAYOUTS = ["contiguous", "per_document", "zigzag", "zigzag_row"]
LENGTHS = [0, 1, 70, 0, 5, 33, 0]
SMALL = {"sizes": (24, 16), "dtype": "float32"}


def methods_for(layout):
    return {name: METHODS[name] for name in (("allgather", "p2p") if layout.startswith("zigzag") else METHODS)}


def check(case, ranks, layout, want=None, **options):
    with poisoned_allocations():
        runs = {
            name: whole(actual, case, ranks, layout=layout, **options, **method)
            for name, method in methods_for(layout).items()
        }
    assert_within_limits(case, runs, want or expected(case))


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({"layout": "per_document"}, [[0, 1, 2, 3, 4], [5, 6, 7], [8, 9]]),
        ({"layout": "zigzag"}, [[0, 1, 2, 3, 9], [4, 5, 8], [6, 7]]),
        ({"layout": "zigzag_row"}, [[0, 1, 9], [2, 3, 8], [4, 5, 6, 7]]),
        ({"layout": "per_document", "num_decodes": 1}, [[0, 1, 2, 3, 4], [0, 5, 6, 7], [0, 8, 9]]),
    ],
)
def test_which_tokens_a_rank_holds(options, want):
    # The documents are [0], [1] and [2, ..., 9].
    def work(communicator):
        context = context_over(communicator, torch.tensor([0, 1, 2, 10]), **options)
        local = context.shard(torch.arange(10), dim=0)
        assert context.gather(local, dim=0).tolist() == list(range(10))
        return local.tolist()

    assert on_threads(3, work) == want


def test_zigzag_row_takes_a_row_that_was_cut_whole(device):
    def work(communicator):
        context = context_over(communicator, torch.tensor([0, 4, 8]), layout="zigzag_row")
        x = torch.tensor([[1.0, 2, 7, 8], [3, 4, 5, 6]], device=device)[communicator.rank].view(1, 4, 1)
        return context.gather(causal_conv1d(x, torch.ones(1, 4, device=device), cp_context=context)[0])

    assert on_threads(2, work)[0].flatten().tolist() == [1, 3, 6, 10, 5, 11, 18, 26]


@pytest.mark.parametrize(
    ("boundaries", "sharded", "count"), [([0, 4, 8], False, 2), ([0, 4, 8], True, 0), ([0, 8], False, 0)]
)
def test_zigzag_warns_once_of_tokens_that_may_have_been_cut_as_a_row(recwarn, boundaries, sharded, count):
    def work(communicator):
        context = context_over(communicator, torch.tensor(boundaries), layout="zigzag")
        x = context.shard(torch.ones(1, 8, 1)) if sharded else torch.ones(1, 4, 1)
        for _ in range(3):
            causal_conv1d(x, torch.ones(1, 4), cp_context=context)

    warnings.simplefilter("always")
    on_threads(2, work)
    assert sum("layout='zigzag_row'" in str(each.message) for each in recwarn) == count  # One for each rank.


@pytest.mark.parametrize("states", [False, True])
@pytest.mark.parametrize("ranks", [1, 2, 5])
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_every_document_is_cut(device, rule, layout, ranks, states):
    check(make_case(device, rule, LENGTHS, states=states, **SMALL), ranks, layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sixteen_ranks(device, rule, layout):
    case = make_case(device, rule, [3, 1000, 21], heads=(2, 2))
    runs = {degree: whole(actual, case, 16, layout=layout, ulysses_degree=degree) for degree in (1, 2)}
    assert_within_limits(case, runs, expected(case))


@pytest.mark.parametrize(("ranks", "degree"), [(3, 3), (6, 2), (6, 3)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_split_heads(device, rule, layout, ranks, degree):
    case = make_case(device, rule, LENGTHS, heads=(degree, 2 * degree), **SMALL)
    fuse_norm(case)
    fuse_gate(case)
    check(case, ranks, layout, ulysses_degree=degree)


def test_split_heads_with_padding_empty_ranks_and_transposed_states(device, rule):
    case = make_case(device, rule, [10, 60], heads=(2, 2), sizes=(16, 16), dtype="float32", padding=9)
    case.options["state_v_first"] = True
    check(case, 8, "contiguous", ulysses_degree=2, shard_sizes=[0, 12, 0, 0, 30, 31, 6, 0])


def test_split_heads_keep_each_state_row_on_its_rank(device):
    case = make_case(device, "gdn", [2, 6], heads=(2, 2), **SMALL)

    def work(communicator):
        return actual(case, context_over(communicator, torch.tensor(case.boundaries), ulysses_degree=2))

    results = on_threads(4, work)
    for name, want in (("final_state", [[0], [], [], [1]]), ("dinitial_state", [[0], [1], [], []])):
        assert [[row for row in range(2) if result[name][row].any()] for result in results] == want


def test_split_heads_where_one_rank_alone_uses_the_final_state(device):
    case = make_case(device, "gdn", [40], heads=(2, 2), **SMALL)

    def compute(case, context):
        holds_the_last_token = context.shard(torch.arange(40), dim=0)[-1] == 39
        return actual(case if holds_the_last_token else replace(case, grad_final_state=None), context)

    assert_within_limits(case, {"split": whole(compute, case, 4, ulysses_degree=2)}, expected(case))


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_dense_batches(device, rule, layout, degree):
    packed = make_case(device, rule, [9, 28] * 3, heads=(2, 2), **SMALL)
    fuse_gate(packed)

    def rows(tensor):
        return tensor.view(3, 37, *tensor.shape[2:])

    inputs = {name: rows(x) if name in TOKEN_INPUTS else x for name, x in packed.inputs.items()}
    case = replace(packed, inputs=inputs, boundaries=[0, 9, 37], grad_output=rows(packed.grad_output))
    want = {name: rows(x) if x.shape[:2] == (1, 111) else x for name, x in expected(packed).items()}
    check(case, 4, layout, want, ulysses_degree=degree)


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        *((batch, {"layout": layout}) for batch in (1, 3) for layout in LAYOUTS),
        (1, {"layout": "per_document", "num_decodes": 3}),
        (2, {"layout": "zigzag", "ulysses_degree": 2}),
    ],
    ids=str,
)
def test_the_convolution(device, batch, options):
    case = convolution_cases.make_case(device, [1, 0, 2, 30, 7, 0, 11], batch=batch)
    with poisoned_allocations():
        convolution_cases.assert_right(case, {"split": whole(convolution_cases.actual, case, 4, **options)})


def test_decodes_count_once(device, rule):
    case = make_case(device, rule, [1, 0, 2, 50, 9, 70, 12], **SMALL)
    fuse_gate(case)
    check(case, 3, "per_document", num_decodes=3)


def test_a_gathered_decode_has_its_gradient_on_rank_0():
    def work(communicator):
        context = context_over(communicator, torch.tensor([0, 1, 5]), layout="per_document", num_decodes=1)
        x = torch.ones(1, 5, requires_grad=True)
        context.gather(context.shard(x)).sum().backward()
        return x.grad[0].tolist()

    assert on_threads(2, work) == [[1, 1, 1, 0, 0], [0, 0, 0, 1, 1]]


def test_a_server_continues_requests_from_shared_states(device, rule):
    """Three requests over two steps. In the second, the first two only decode."""
    case = make_case(device, rule, [21, 8, 90], **SMALL)
    steps = [(0, [range(20), range(21, 28), range(29, 70)]), (2, [range(20, 21), range(28, 29), range(70, 119)])]
    want = expected(case)

    def work(communicator):
        states = case.inputs["initial_state"]
        for num_decodes, requests in steps:
            tokens = torch.tensor([token for request in requests for token in request], device=device)
            cu_seqlens = torch.tensor([0, *map(len, requests)]).cumsum(0)
            context = context_over(communicator, cu_seqlens, layout="per_document", num_decodes=num_decodes)
            held = context.shard(tokens, dim=0)
            inputs = [case.inputs[name][:, held] for name in TOKEN_INPUTS]
            output, final_state = OPS[rule](*inputs, initial_state=states, output_final_state=True, cp_context=context)
            states = context.share_states(final_state)
            assert_within_limits(case, {"step": {"output": output}}, {"output": want["output"][:, held]})
        assert_within_limits(case, {"end": {"final_state": states}}, {"final_state": want["final_state"]})

    on_threads(4, work)


def test_the_states_of_a_batch_are_shared():
    def work(communicator):
        context = context_over(communicator, torch.tensor([0, 2, 4]))
        return context.share_states(torch.full((6, 1), communicator.rank)).flatten().tolist()

    assert on_threads(2, work) == [[0, 1] * 3] * 2


@pytest.mark.parametrize(
    ("options", "batch", "message"),
    [
        ({"ulysses_degree": 2}, 1, "k must have a multiple of ulysses_degree = 2 heads, got 1"),
        ({"shard_sizes": [4, 5]}, 2, "k must have a batch size of 1 where the context has padding or decodes, got 2"),
    ],
)
def test_an_impossible_call_raises_on_every_rank(options, batch, message):
    def work(communicator):
        context = context_over(communicator, torch.tensor([0, 8]), **options)
        x = context.shard(torch.ones(batch, sum(options.get("shard_sizes", [8])), 1, 4))
        with pytest.raises(ValueError, match=message):
            OPS["kda"](x, x, x, -x, x[..., 0], cp_context=context)

    on_threads(2, work)
