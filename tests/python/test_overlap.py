"""The work beside a transfer neither reads what is still to come nor writes what is being sent."""

import threading
from collections import defaultdict
from unittest import mock

import pytest
import torch

import attention_cases
from cases import actual, assert_same_bits, make_case
from deltarelay import _latent_attention, _native, latent_attention
from ranks import METHODS, LateTransport, late_communicators, on_contexts, whole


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


@pytest.mark.parametrize("method", ["allgather", "ring"])
def test_the_first_kernels_run_while_lent_queries_travel(method):
    """A rank's own keys are expanded just before its first kernels, which shows when those start."""
    q, latent, events = torch.ones(4096, 1, 8), torch.ones(4096, 4), defaultdict(list)
    exchange, expand = LateTransport.exchange, _latent_attention._expand

    def recorded(self, sends, receives):
        finish = exchange(self, sends, receives)
        events[threading.get_ident()].append("start")
        return lambda: (finish(), events[threading.get_ident()].append("finish"))

    def work(context):
        events[threading.get_ident()].clear()
        latent_attention(
            context.shard(q, 0), context.shard(latent, 0), torch.ones(16, 4), causal=True, cp_context=context
        )
        return events[threading.get_ident()]

    with (
        mock.patch.object(_native, "thread_communicators", late_communicators),
        mock.patch.object(LateTransport, "exchange", recorded),
        mock.patch.object(
            _latent_attention,
            "_expand",
            lambda *given: (events[threading.get_ident()].append("kernels"), expand(*given)),
        ),
    ):
        for found in on_contexts(4, [0, 4096], work, attention_method=method, watch_calls=False):
            assert found[:3] == ["start", "kernels", "finish"]
