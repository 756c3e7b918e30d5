"""Prefill and decoding in place on a pool of states."""

import re

import pytest
import torch

import oracle
from cases import on_every_kernel
from deltarelay._cli.error_limits import FLOAT32
from pool_cases import KINDS, actual, check, make_case

every_kind = pytest.mark.parametrize("kind", KINDS)
both_phases = pytest.mark.parametrize("phase", ["prefill", "decode"])


@every_kind
@both_phases
@pytest.mark.parametrize(("dtype", "v_first"), [("float32", False), ("float32", True), ("bf16", False), ("bf16", True)])
def test_slots_with_padding_and_without_history(device, kind, phase, dtype, v_first):
    lengths = [1, 70 if phase == "prefill" else 5, 2, 0, 3, 0, 1]
    case = make_case(device, kind, lengths, dtype=dtype, padding=2, v_first=v_first)
    case.slots = {
        "state_indices": [7, 2, -1, 4, 11, 5, 0],
        "has_initial_state": [True, True, True, True, False, False, False],
    }
    case.memory[[22, 10, 0, 6]] = torch.nan
    check(case, phase)


@pytest.mark.parametrize("dtype", ["float32", "bf16", "fp16"])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("float_pool", [False, True])
def test_the_update_on_whole_strips_of_channels(device, dtype, channels_last, float_pool):
    case = make_case(device, "convolution", [1, 3, 2, 0], dtype=dtype, padding=2, v_first=channels_last, channels=1152)
    if float_pool:
        case.memory = case.memory.float()
    case.slots = {"state_indices": [7, 2, -1, 4], "has_initial_state": [True, False, True, False]}
    check(case, "decode")
    case.slots = {"state_indices": [[5, 1, 9], [0, 3, 2], [4, 6, -1], [7, 8, 10]], "num_accepted_tokens": [3, 1, 2, 1]}
    check(case, "decode")


@every_kind
@both_phases
def test_a_dense_batch_of_odd_sizes(device, kind, phase):
    sizes = {"channels": 261, "width": 7} if kind == "convolution" else {"sizes": (135, 9)}
    case = make_case(device, kind, [4, 4, 4], **sizes)
    case.slots, case.dense = {"state_indices": [3, -1, 1]}, True
    if phase == "prefill":
        case.slots |= {"checkpoint_indices": [[4, 5], [6, 7], [8, 9]], "checkpoint_every": 2}
    check(case, phase)


@every_kind
@pytest.mark.parametrize(("dtype", "v_first"), [("float32", False), ("bf16", False), ("bf16", True)])
@pytest.mark.parametrize("every", [3, 64, 100, 10**12])
def test_prefill_writes_checkpoints(device, kind, dtype, v_first, every):
    case = make_case(device, kind, [63, 200, 0, 128, 70], slots=16, dtype=dtype, padding=5, v_first=v_first)
    case.slots = {
        "state_indices": [0, 1, 2, 3, -1],
        "has_initial_state": [True, True, True, False, True],
        "checkpoint_indices": [[4, 5, 6], [7, -1, 8], [9, 9, 9], [10, 11, 12], [13, 14, 15]],
        "checkpoint_every": every,
    }
    case.memory[6] = torch.nan
    check(case, "prefill")


@every_kind
@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize("accepted", [None, [3, 1, 2, 1, 2]])
def test_draft_tokens(device, kind, v_first, accepted):
    case = make_case(device, kind, [3, 2, 3, 1, 0], slots=16, v_first=v_first)
    case.slots = {"state_indices": [[5, 1, 9], [0, 3, 2], [4, 6, -1], [-1, 7, 8], [10, 11, 12]]}
    if accepted:
        case.slots["num_accepted_tokens"] = accepted
    check(case, "decode")


@every_kind
def test_a_request_from_prefill_through_rejected_drafts(device, kind):
    case = make_case(device, kind, [76])
    case.slots = {"state_indices": [4], "has_initial_state": [False]}
    want, _ = actual(case, "prefill")
    pool, outputs = case.memory, []

    def step(phase, tokens, **slots):
        slots = {name: torch.tensor([value], device=device) for name, value in slots.items()}
        inputs = {name: x[:, tokens] for name, x in case.tokens.items()}
        return case.op(phase)(**inputs, **case.others, **slots, initial_state=pool)[0][0]

    outputs.append(step("prefill", list(range(70)), state_indices=4, has_initial_state=False))
    accepted = 1
    for drafts, now_accepted in (([70, 71, 3], 2), ([72, 9, 8], 1), ([73, 74, 75], 3)):
        outputs.append(step("decode", drafts, state_indices=[4, 2, 6], num_accepted_tokens=accepted)[:now_accepted])
        accepted = now_accepted
    assert oracle.relative_error(torch.cat(outputs), want) < FLOAT32


@every_kind
@both_phases
@pytest.mark.usefixtures("much_memory")
def test_a_slot_past_2_to_the_31_elements(device, kind, phase):
    case = make_case(device, kind, [3], slots=1)
    case.slots = {"state_indices": [0]}
    want, memory = actual(case, phase)
    arguments, _ = case.arguments()
    state = case.memory[0]
    # Only the touched pages are ever backed on the host.
    pool = state.new_empty(2**31 + state.numel()).as_strided((4097, *state.shape), (2**19, *state.stride()))
    pool[4096] = pool[0] = state
    slot = torch.tensor([4096], dtype=torch.int32, device=device)
    output, _ = case.op(phase)(**arguments | {"initial_state": pool, "state_indices": slot})
    assert torch.equal(output[0], want)
    assert torch.equal(pool[4096], memory[0])
    assert torch.equal(pool[0], state)


@pytest.mark.gpu
@every_kind
@both_phases
def test_bad_indices_on_the_device_stay_within_the_pool(kind, phase):
    case = make_case("cuda", kind, [3, 2, 3])
    far = 2**40
    if phase == "decode":
        case.slots = {"state_indices": [[far, 12], [1, -far], [2, far]], "num_accepted_tokens": [far, -far, 0]}
    else:
        case.slots = {"state_indices": [12, 1, 2], "checkpoint_indices": [[far], [12], [-far]], "checkpoint_every": 1}
    for case.boundaries in ([0, 3, 5, 8], [0, 2**30, -5, 7], [8, 5, 3, 0]):
        for _, memory in on_every_kernel("cuda", lambda: actual(case, phase)).values():
            assert set((memory != case.memory).flatten(1).any(1).nonzero()[:, 0].tolist()) <= {2, 4}


@pytest.mark.gpu
@every_kind
@both_phases
def test_a_graph_replays_with_new_slots(kind, phase):
    case = make_case("cuda", kind, [2, 2], dtype="bf16")
    case.slots = {"state_indices": [0, 1]}
    if phase == "prefill":
        case.slots |= {"checkpoint_indices": [[8], [9]], "checkpoint_every": 2}
    actual(case, phase)
    arguments, memory = case.arguments()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output, _ = case.op(phase)(**arguments)
    arguments["state_indices"][0] = case.slots["state_indices"][0] = 5
    arguments["cu_seqlens"][1] = case.boundaries[1] = 1
    graph.replay()
    torch.testing.assert_close((output[0], memory), actual(case, phase), rtol=0, atol=0)


@every_kind
@pytest.mark.parametrize(
    ("phase", "slots", "message"),
    [
        ("decode", {"state_indices": [0, 12]}, "state_indices must lie in [-1, 11], got 12 for sequence 1"),
        ("prefill", {"state_indices": [-2, 0]}, "state_indices must lie in [-1, 11], got -2 for sequence 0"),
        ("decode", {"state_indices": [3, 3]}, "state_indices must name each slot once, got slot 3 twice"),
        ("decode", {"state_indices": [0, 1, 2]}, "state_indices must have shape [N] or [N, S] with N = 2, got [3]"),
        ("decode", {"state_indices": [0.0, 1.0]}, "state_indices must be int32 or int64, got float32"),
        ("decode", {"state_indices": [[0], [1]]}, "must have a column for each of a sequence's 2 tokens"),
        ("prefill", {"state_indices": [[0, 1], [2, 3]]}, "state_indices must have shape [N], got [2, 2]"),
        ("prefill", {"has_initial_state": [True, True]}, "state_indices must be a tensor, got none"),
        ("prefill", {"state_indices": [0, 1], "has_initial_state": [1, 0]}, "must be bool, got int64"),
        ("decode", {"state_indices": [0, 1], "num_accepted_tokens": [1, 1]}, "must come with state_indices [N, S]"),
        (
            "decode",
            {"state_indices": [[0, 1], [2, 3]], "num_accepted_tokens": [1, 3]},
            "num_accepted_tokens must lie in [1, 2], got 3 for sequence 1",
        ),
        ("prefill", {"state_indices": [0, 1], "checkpoint_every": 2}, "checkpoint_indices must be a tensor, got none"),
        ("prefill", {"state_indices": [0, 1], "checkpoint_indices": [[2], [3]]}, "checkpoint_every must be at least 1"),
        (
            "prefill",
            {"state_indices": [0, 1], "checkpoint_indices": [[2], [0]], "checkpoint_every": 1},
            "checkpoint_indices and state_indices must name each slot once, got slot 0 twice",
        ),
    ],
)
def test_bad_slots_are_refused_before_any_write(kind, phase, slots, message):
    case = make_case("cpu", kind, [1, 2], **({} if kind == "convolution" else {"sizes": (4, 4)}))
    case.slots = slots
    arguments, memory = case.arguments()
    with pytest.raises((ValueError, TypeError), match=rf"^(chunk|fused_recurrent|causal_conv1d).*{re.escape(message)}"):
        case.op(phase)(**arguments)
    assert torch.equal(memory, case.memory)


@every_kind
@both_phases
def test_a_bad_pool_is_refused(kind, phase):
    case = make_case("cpu", kind, [1, 2])
    case.slots = {"state_indices": [0, 1]}
    arguments, memory = case.arguments()
    for pool, message in (
        (None, "must be a tensor, got none"),
        (memory[:, :1], r"must have shape \[slots, "),
        (memory.double(), "must be float32.*got float64"),
        (memory[:1].expand_as(memory), "is written, so it must not repeat elements"),
        (memory.as_strided(memory.shape, (memory.stride(0) // 2, *memory.stride()[1:])), "is written, so it must not"),
    ):
        with pytest.raises((ValueError, TypeError), match=f"(initial_state|cache) {message}"):
            case.op(phase)(**arguments | {"initial_state": pool})
