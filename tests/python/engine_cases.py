"""A `PoolCase` with the options that engines add, and the oracle's results for it."""

from dataclasses import replace
from itertools import pairwise

import torch

import cases
import oracle
import pool_cases
from deltarelay._cli.error_limits import limit

WIDTH = 4
WRITTEN = "initial_state", "checkpoint_states", "draft_states"


def make_case(device, kind, lengths, pool="float32", columns=WIDTH - 1, v_first=False, **options):
    """The convolution has a whole strip of channels and a rest."""
    sizes = {} if kind == "convolution" else {"sizes": (32, 48), "heads": (1, 2)}
    case = pool_cases.make_case(device, kind, lengths, v_first=v_first, **sizes | options)
    if kind == "convolution":
        memory = torch.randn(*case.memory.shape[:2], columns, generator=torch.Generator().manual_seed(2))
        case.memory = memory.mT.contiguous().mT if v_first else memory
    case.memory = case.memory.to(device, cases.DTYPES[pool])
    return case


def buffer(case, *leading, dtype="float32"):
    return torch.full((*leading, *case.memory.shape[1:]), 7.0, dtype=cases.DTYPES[dtype], device=case.memory.device)


def follow(case, state, tokens):
    """The oracle's outputs and state after these of the case's tokens."""
    state, tokens = state.cpu().double(), list(tokens)
    if not tokens:
        return 0, state
    path = replace(case, tokens={name: x[:, tokens] for name, x in case.tokens.items()})
    if case.kind != "convolution":
        return pool_cases.advance(path, 0, len(tokens), state)
    width = case.others["weight"].shape[1]
    output, _ = pool_cases.advance(path, 0, len(tokens), torch.nn.functional.pad(state, (width - state.shape[1], 0)))
    return output, torch.cat([state, path.tokens["x"][0].T.cpu()], 1)[:, len(tokens) :]


def _ancestors(parents, token):
    return [*_ancestors(parents, parents[token]), token] if token else [0]


def _stops(slots, index, length):
    """For each state that is stored on the way: the tokens before it, the argument that takes it, and where."""
    row = {name: value[index] for name, value in slots.items() if isinstance(value, list)}
    paths = (_ancestors(row.get("draft_parents", range(-1, length)), token) for token in range(length))
    if "draft_states" in slots:
        return [(path, "draft_states", (row.get("draft_indices", index), path[-1])) for path in paths]
    if isinstance(row["state_indices"], list):
        return [(path, "initial_state", (row["state_indices"][path[-1]],)) for path in paths]
    offsets, rows = (
        torch.tensor(row.get(f"checkpoint_{name}", default)).view(-1).tolist()
        for name, default in (("offsets", -1), ("indices", index))
    )
    name = "checkpoint_states" if "checkpoint_states" in slots else "initial_state"
    checkpoints = [(range(offset), name, (at,)) for offset, at in zip(offsets, rows, strict=True) if offset >= 0]
    return [*checkpoints, (range(length), "initial_state", (row["state_indices"],))]


def expected(case):
    """The output, and the states that are written, by argument and position."""
    slots, states = case.slots, {}
    padding = -1, slots.get("padding_slot")
    output = torch.zeros(case.tokens["x" if case.kind == "convolution" else "v"].shape[1:], dtype=torch.float64)
    for index, (begin, end) in enumerate(pairwise(case.boundaries)):
        slot = slots["state_indices"][index]
        if isinstance(slot, list):
            slot = slot[max(slots.get("num_accepted_tokens", {index: 1})[index], 1) - 1]
        if slot in padding or begin == end:
            continue
        first = case.memory[2 * slot] * slots.get("has_initial_state", {index: True})[index]
        for path, name, at in _stops(slots, index, end - begin):
            tokens = [begin + token for token in path]
            output[tokens], state = follow(case, first, tokens)
            if at[0] not in (padding if name == "initial_state" else (-1,)):
                states[name, at] = state
    return output, states


def actual(case, phase, op=None):
    """The output, and copies of whatever holds states."""
    arguments, _ = case.arguments()
    written = {
        name: arguments[name] if name == WRITTEN[0] else arguments[name].clone()
        for name in WRITTEN
        if name in arguments
    }
    return (op or case.op(phase))(**arguments | written)[0].flatten(0, 1), written


def check(case, phase):
    want_output, states = expected(case)
    allowed = limit("output", case.dtype, "persistent")
    for label, (output, written) in cases.on_every_kernel(case.memory.device, lambda: actual(case, phase)).items():
        assert oracle.relative_error(output, want_output) <= allowed, label
        assert not output.cpu()[want_output.flatten(1).eq(0).all(1)].any(), f"{label}: padding is not zero"
        before = {name: case.slots.get(name, case.memory[::2]) for name in written}
        for (name, at), state in states.items():
            rounding = oracle.relative_error(state.to(written[name].dtype), state)
            assert oracle.relative_error(written[name][at], state) <= allowed + rounding, f"{label}: {name}{at}"
            written[name][at] = before[name][at]
        torch.testing.assert_close(written, before, rtol=0, atol=0)
