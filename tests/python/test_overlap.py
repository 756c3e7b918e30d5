"""The work beside a transfer neither reads what is still to come nor writes what is being sent."""

from unittest import mock

import pytest

import attention_cases
from cases import actual, assert_same_bits, make_case
from deltarelay import _native
from ranks import METHODS, late_communicators, on_contexts, whole


def assert_waiting_changes_nothing(compute):
    want = compute()
    with mock.patch.object(_native, "thread_communicators", late_communicators):
        assert_same_bits(compute(), want)


@pytest.mark.parametrize("layout", ["contiguous", "per_document"])
@pytest.mark.parametrize("options", [*METHODS.values(), {"ulysses_degree": 2}], ids=str)
def test_the_delta_rule(device, layout, options):
    case = make_case(device, "kda", [9, 100, 11], "persistent", heads=(2, 2), sizes=(16, 32), dtype="float32")
    assert_waiting_changes_nothing(lambda: whole(actual, case, 6, layout=layout, **options))


@pytest.mark.parametrize("method", ["allgather", "ring"])
@pytest.mark.parametrize("options", [{}, {"layout": "zigzag"}, {"ulysses_degree": 2}], ids=str)
def test_attention(device, method, options):
    case = attention_cases.make_case(device, [9, 100, 11], sizes=(16, 32), causal=True)

    def work(context):
        return attention_cases.whole(case, context)

    assert_waiting_changes_nothing(
        lambda: on_contexts(6, case.query_boundaries, work, attention_method=method, **options)[0]
    )
