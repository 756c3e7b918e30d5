"""Prefill on a pool under a context."""

from dataclasses import replace

import pytest
import torch

import oracle
import pool_cases
from deltarelay._cli.error_limits import limit
from engine_cases import expected, make_case
from ranks import on_contexts

every_kind = pytest.mark.parametrize("kind", pool_cases.KINDS)


def split_call(case, context, op=None):
    arguments, memory = case.arguments()
    del arguments["cu_seqlens"]
    arguments |= {name: context.shard(x) for name, x in case.tokens.items()}
    output, _ = (op or case.op("prefill"))(**arguments, cp_context=context)
    return context.gather(output)[0], memory


@every_kind
@pytest.mark.parametrize(("pool", "v_first"), [("float32", False), ("bf16", True)])
@pytest.mark.parametrize(
    "options", [{}, {"layout": "zigzag"}, {"layout": "per_document", "num_decodes": 1}], ids=lambda x: x.get("layout")
)
def test_every_rank_ends_with_the_whole_pool(device, kind, pool, v_first, options):
    case = make_case(device, kind, [1, 70, 0, 9, 2, 20], pool, v_first=v_first)
    case.slots = {"state_indices": [4, 2, 2, 0, -1, 7], "has_initial_state": [True] * 5 + [False], "padding_slot": 0}
    want, states = expected(case)
    allowed = limit("output", case.dtype, "persistent")
    for output, memory in on_contexts(3, case.boundaries, lambda context: split_call(case, context), **options):
        assert oracle.relative_error(output, want) <= allowed
        assert not output[71:82].any()
        for (_, (slot,)), state in states.items():
            rounding = oracle.relative_error(state.to(memory.dtype), state)
            assert oracle.relative_error(memory[2 * slot], state) <= allowed + rounding
            memory[2 * slot] = case.memory[2 * slot]
        assert torch.equal(memory, case.memory)


@every_kind
@pytest.mark.parametrize(
    ("slots", "message"),
    [
        ({"state_indices": [1]}, r"state_indices must have shape \[N\] with N = 2"),
        ({"state_indices": [1, 1]}, "state_indices must name each slot once"),
        ({"checkpoint_offsets": [1, 1], "checkpoint_indices": [2, 3]}, "checkpoints must be absent under a context"),
    ],
)
def test_bad_slots_on_one_rank_raise_on_all(kind, slots, message):
    case = replace(make_case("cpu", kind, [5, 6]), slots={"state_indices": [0, 1]})

    def work(context):
        own = replace(case, slots=case.slots | slots) if context.shard(torch.arange(11)[None])[0, 0] == 0 else case
        with pytest.raises(RuntimeError if own is case else ValueError, match=None if own is case else message):
            split_call(own, context)

    on_contexts(2, case.boundaries, work, check_calls=True)


@every_kind
def test_a_compiled_call_keeps_its_context(kind, compiler_on_threads):
    case = replace(make_case("cpu", kind, [5, 6]), slots={"state_indices": [0, 1]})
    ops = case.op("prefill"), torch.compile(case.op("prefill"), backend="aot_eager")
    for want, got in on_contexts(1, case.boundaries, lambda context: [split_call(case, context, op) for op in ops]):
        torch.testing.assert_close(got, want, rtol=0, atol=0)
