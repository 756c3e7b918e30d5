"""Properties of every op, on drawn calls. The draws are the same in every run."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attention_cases
from calls import DIMS, OPS, TRAINING, actual, assert_right, expected, make_call, on_every_kernel
from cases import DTYPES, assert_same_bits
from deltarelay import merge_attention, varlen_attention
from ranks import whole
from strategies import LENGTHS, band_options, calls, head_sizes, split_calls, views_of

# The limits are those of 1,024 tokens and 128 channels. The errors of far smaller calls scatter more.
MARGIN = 3


def assert_close(call, runs, want):
    """Two kinds of result can cancel to almost nothing, and are measured against the terms that they come from."""
    floors = {}
    if "M" in want:
        floors["M"] = want["M"].shape[:3].numel() ** 0.5  # The norm of the identity.
    if "dA_log" in want:
        floors["dA_log"] = floors["ddt_bias"] = call.boundaries[-1] ** 0.5 * want["dg"].float().norm().item()
    assert_right(call, runs, want, MARGIN, floors)


@pytest.mark.parametrize("op", OPS)
@given(data=st.data())
def test_any_call_equals_the_oracle(device, op, data):
    call = data.draw(calls(device, op))
    call = call.with_tensors(lambda _, x: data.draw(st.just(x) | views_of(x)))
    on_host, index_type = data.draw(st.booleans()), data.draw(st.sampled_from([torch.int32, torch.int64]))
    cu_seqlens = torch.tensor(call.boundaries, dtype=index_type, device="cpu" if on_host else device)
    assert_close(call, on_every_kernel(call, partial(actual, cu_seqlens=cu_seqlens)), expected(call))


@pytest.mark.parametrize("op", [op for op in OPS if not op.startswith("attention")])
@given(rows=st.integers(1, 3), length=st.integers(17, 135), data=st.data())
def test_the_rows_of_a_batch_are_documents(device, op, rows, length, data):
    dtype = data.draw(st.sampled_from(list(DTYPES)))
    call = make_call(device, op, [length] * rows, sizes=data.draw(head_sizes(dtype)), dtype=dtype)
    assert_close(call, on_every_kernel(replace(call, dense=True)), actual(call))


@pytest.mark.parametrize("op", TRAINING)
@given(data=st.data())
def test_any_split_over_ranks_equals_the_oracle(device, op, data):
    call, ranks, options = data.draw(split_calls(device, op))
    assert_close(call, on_every_kernel(call, lambda call: whole(actual, call, ranks, **options)), expected(call))


def in_two_parts(call, cut):
    """The results of one document from two calls. A state goes forward between them, and its gradient back."""
    first, second = (
        replace(
            call.with_tensors(lambda name, x, part=part: x[:, part] if DIMS.get(name) == 1 else x),
            boundaries=[0, length],
        )
        for part, length in ((slice(cut), cut), (slice(cut, None), call.boundaries[1] - cut))
    )
    before = actual(first)
    if "M" in before:
        after = actual(second)
        joined = {"M": after["M"].double() @ before["M"].double()}
        if "S" in before:
            joined["S"] = after["M"].double() @ before["S"].double() + after["S"]
            joined["G"] = before["M"].double().mT @ after["G"].double() + before["G"]
        return {name: x.float() for name, x in joined.items()}

    second.tensors["initial_state"] = before["final_state"]
    after = actual(second)
    if call.phase == "training":
        first.tensors["grad_final_state"] = after["dinitial_state"]
        before = actual(first)
    joined = {name: torch.cat([x, after[name]], 1) if DIMS.get(name) else x + after[name] for name, x in before.items()}
    joined["final_state"] = after["final_state"]
    return joined | {name: before[name] for name in before.keys() & {"dinitial_state"}}


@pytest.mark.parametrize("op", [op for op in OPS if not op.startswith("attention")])
@given(data=st.data())
def test_a_document_cut_anywhere_carries_its_state(device, op, data):
    call = data.draw(calls(device, op, documents=(1, 1), padded=False, states=True))
    cut = data.draw(st.integers(0, call.boundaries[1]))
    assert_close(call, on_every_kernel(call, partial(in_two_parts, cut=cut)), actual(call))


def assert_contained(data, call, compute):
    count = len(call.boundaries) - 1
    index, poison = data.draw(st.integers(0, count - 1)), data.draw(st.sampled_from([torch.nan, torch.inf]))
    names = data.draw(st.sets(st.sampled_from(sorted(call.tensors.keys() & DIMS.keys())), min_size=1))
    spoiled = call.with_tensors(lambda _, x: x.clone())
    for name in names:
        call.part(spoiled.tensors, index, index + 1)[name].fill_(poison)
    for clean, got in on_every_kernel(call, lambda call: (compute(call), compute(spoiled))).values():
        for others in ((0, index), (index + 1, count)):
            assert_same_bits(call.part(got, *others), call.part(clean, *others))


@pytest.mark.parametrize("op", OPS)
@given(data=st.data())
def test_a_nan_in_one_document_reaches_no_other(device, op, data):
    assert_contained(data, data.draw(calls(device, op, documents=(2, 4))), actual)


@pytest.mark.parametrize("op", TRAINING)
@given(data=st.data())
def test_a_nan_reaches_no_other_document_across_ranks(device, op, data):
    call, ranks, options = data.draw(split_calls(device, op, documents=(2, 4)))
    assert_contained(data, call, lambda call: whole(actual, call, ranks, **options))


@given(lengths=st.lists(st.tuples(LENGTHS, LENGTHS), max_size=3), options=band_options(), data=st.data())
def test_attention_with_keys_of_its_own_and_a_mask(device, lengths, options, data):
    queries, keys = zip(*lengths, data.draw(st.tuples(st.integers(17, 140), st.integers(17, 140))), strict=True)
    dtype = data.draw(st.sampled_from(list(DTYPES)))
    case = attention_cases.make_case(device, queries, keys, sizes=data.draw(head_sizes(dtype)), dtype=dtype, **options)
    if shape := data.draw(st.sampled_from([(), (sum(queries), sum(keys)), (4, sum(queries), sum(keys))])):
        case.options["mask"] = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.6).to(device)
    call = make_call(device, "attention-training", [], dtype=dtype)
    assert_close(call, on_every_kernel(call, lambda _: attention_cases.actual(case)), attention_cases.expected(case))


@given(data=st.data())
def test_attention_cut_anywhere_merges_into_the_whole(device, data):
    call = data.draw(calls(device, "attention-training", documents=(1, 1), padded=False))
    cut, (q, k, v) = data.draw(st.integers(0, call.boundaries[1])), (call.tensors[name][0] for name in "qkv")
    attend = partial(varlen_attention, q, scale=call.options["scale"], return_stats=True)

    def named(results):
        return dict(zip(("output", "row_max", "row_sum"), results, strict=True))

    runs = on_every_kernel(call, lambda _: named(merge_attention([attend(k[:cut], v[:cut]), attend(k[cut:], v[cut:])])))
    assert_close(call, runs, named(attend(k, v)))
