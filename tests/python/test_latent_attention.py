"""`latent_attention`, alone and on ranks that are threads, against the oracle on expanded keys."""

from functools import partial
from itertools import accumulate
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import oracle
from attention_cases import assert_right
from cases import poisoned_allocations
from deltarelay import _native, keep_attention, latent_attention, varlen_attention
from ranks import LateTransport, late_communicators, on_contexts

HEADS, OWN, SHARED, VALUES = 4, 8, 4, 10
LENGTHS = [3, 0, 5, 131, 1, 34]


class Case:
    def __init__(self, device, lengths=LENGTHS, rank=12, dtype=torch.float32, **options):
        self.boundaries, self.options = [0, *accumulate(lengths)], {"causal": True} | options
        generator, tokens = torch.Generator().manual_seed(0), sum(lengths)
        shapes = (tokens, HEADS, OWN + SHARED), (tokens, rank + SHARED), (HEADS * (OWN + VALUES), rank)
        q, latent, weight, incoming = (
            torch.randn(each, generator=generator) for each in (*shapes, (tokens, HEADS, VALUES))
        )
        *self.inputs, self.incoming = (x.to(device, dtype) for x in (q, latent, weight * rank**-0.5, incoming))

    def expected(self):
        window = self.options.get("window", (None, None))
        window = (window[0], 0) if self.options["causal"] else window

        def attend(q, latent, weight):
            return oracle.softmax_attention(
                q, *expanded(latent, weight), self.boundaries, self.boundaries, window=window
            )

        return results(attend, [x.double() for x in self.inputs], self.incoming.double())

    def alone(self):
        attend = partial(latent_attention, cu_seqlens=torch.tensor(self.boundaries), return_stats=True, **self.options)
        return results(attend, self.inputs, self.incoming)

    def split(self, ranks, op=latent_attention, **options):
        def work(context):
            q, latent, incoming = (context.shard(x, 0) for x in (*self.inputs[:2], self.incoming))
            attend = partial(op, cp_context=context, return_stats=True, **self.options)
            own = results(attend, [q, latent, self.inputs[2]], incoming)
            return {name: x if name == "dweight" else context.gather(x, 0) for name, x in own.items()}

        with poisoned_allocations():
            found = on_contexts(ranks, self.boundaries, work, **options)
        return found[0] | {"dweight": sum(each["dweight"].double() for each in found)}


def expanded(latent, weight):
    own, v = (latent[:, :-SHARED] @ weight.T).unflatten(1, (HEADS, -1)).split([OWN, VALUES], 2)
    return torch.cat([own, latent[:, None, -SHARED:].expand(-1, HEADS, -1)], 2), v


def results(attend, inputs, incoming):
    leaves = [x.detach().requires_grad_() for x in inputs]
    found = attend(*leaves)
    values = (*found, *torch.autograd.grad(found[0], leaves, incoming))
    return dict(
        zip(("output", "row_max", "row_sum", "dq", "dlatent", "dweight"), map(torch.detach, values), strict=True)
    )


def check(case, ranks, **options):
    runs = {method: case.split(ranks, attention_method=method, **options) for method in ("allgather", "ring")}
    assert_right(runs | {"alone": case.alone()}, case.expected(), torch.float32)


@pytest.mark.parametrize("layout", ["contiguous", "per_document", "zigzag", "zigzag_row"])
@pytest.mark.parametrize(("ranks", "degree"), [(1, 1), (3, 1), (4, 2), (4, 4)])
def test_every_layout_and_band(device, layout, ranks, degree):
    for band in ({}, {"causal": False}, {"window": (20, None)}):
        check(Case(device, **band), ranks, layout=layout, ulysses_degree=degree)


@pytest.mark.parametrize(
    "options",
    [{"shard_sizes": [0, 100, 0, 74]}, {"shard_sizes": [8, 131, 1, 34]}, {"layout": "per_document", "num_decodes": 3}],
)
def test_wide_latents_on_empty_ranks_whole_documents_and_decodes(device, options):
    check(Case(device, rank=512), 4, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_sixteen_bits_are_as_exact_as_on_one_rank(device, dtype, layout):
    case = Case(device, dtype=dtype)
    want, alone, split = case.expected(), case.alone(), case.split(4, layout=layout)
    for name in ("output", "dq", "dlatent", "dweight"):
        assert oracle.relative_error(split[name], want[name]) < 1.5 * oracle.relative_error(alone[name], want[name]), (
            name
        )


@pytest.mark.parametrize("method", ["allgather", "ring"])
def test_only_the_compact_keys_travel_and_not_too_early(method):
    case, sent, exchange = Case("cpu", [160], causal=False), [], LateTransport.exchange

    def counted(self, sends, receives):
        sent.extend(len(x) for _, x in sends)
        return exchange(self, sends, receives)

    def work(context):
        q, latent, incoming = (context.shard(x, 0) for x in (*case.inputs[:2], case.incoming))
        results(partial(latent_attention, cp_context=context, return_stats=True), [q, latent, case.inputs[2]], incoming)

    with mock.patch.object(_native, "thread_communicators", late_communicators):
        assert_right({"late": case.split(4, attention_method=method)}, case.expected(), torch.float32)
        with mock.patch.object(LateTransport, "exchange", counted):
            on_contexts(4, case.boundaries, lambda _: None, attention_method=method, watch_calls=False)
            building = sum(sent)
            on_contexts(4, case.boundaries, work, attention_method=method, watch_calls=False)
    # Each token goes to three ranks in the forward and in the backward, and its gradient comes back.
    assert sum(sent) - 2 * building == 3 * 3 * case.inputs[1].nbytes


def test_a_checkpoint_keeps_the_output(device):
    case = Case(device)
    op = partial(checkpoint, latent_attention, use_reentrant=False, context_fn=keep_attention)
    with mock.patch.object(_native, "latent_attention_forward", wraps=_native.latent_attention_forward) as forward:
        assert_right({"kept": case.split(2, op)}, case.expected(), torch.float32)
    assert forward.call_count == 2


@pytest.mark.usefixtures("compiler_on_threads")
def test_one_graph(device):
    case = Case(device)
    op = torch.compile(latent_attention, fullgraph=True, backend="aot_eager")
    assert_right({"compiled": case.split(2, op)}, case.expected(), torch.float32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"weight": torch.ones(7, 3)},
            r"weight must have shape \[H \(D - S \+ DV\), R\], with H = 2, D = 4 and R \+ S = 4",
        ),
        ({"weight": torch.ones(6, 3)}, "weight must have shape"),
        ({"weight": torch.ones(600, 3)}, "the values must have a head size from 1 to 256, got 297"),
        ({"weight": None}, "weight must be a tensor, got NoneType"),
        ({"latent": torch.ones(4, 4).half()}, "latent must have 2 dimensions, and the type and device of q"),
        ({"latent": torch.ones(8, 4)}, "latent must have the 4 tokens of rank 1 in cp_context, got 8"),
    ],
)
def test_bad_input_on_one_rank_raises_on_all(change, message):
    good = {"q": torch.ones(4, 2, 4), "latent": torch.ones(4, 4), "weight": torch.ones(14, 3)}

    def work(context):
        bad = context.shard(torch.arange(8), 0)[0] > 0
        with pytest.raises((ValueError, TypeError) if bad else RuntimeError, match=message if bad else "on rank 1"):
            latent_attention(**good | (change if bad else {}), cp_context=context)
        with pytest.raises(RuntimeError, match="must be the same on every rank"):
            latent_attention(**good, cp_context=context) if bad else varlen_attention(
                *[good["q"]] * 3, cp_context=context
            )
        return latent_attention(**good, cp_context=context)

    for output in on_contexts(2, [0, 8], work, check_calls=True):
        torch.testing.assert_close(output, torch.full((4, 2, 4), 3.0))
