"""A call in place on a pool of states, for the two recurrences and the convolution alike."""

from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import torch

import cases
import convolution_cases
import deltarelay
import oracle
from deltarelay._cli.error_limits import limit

DECODERS = {"gdn": deltarelay.fused_recurrent_gated_delta_rule, "kda": deltarelay.fused_recurrent_kda}
KINDS = ["gdn", "kda", "convolution"]


def _update(initial_state, **arguments):
    return deltarelay.causal_conv1d_update(cache=initial_state, **arguments)


@dataclass
class PoolCase:
    kind: str
    tokens: dict  # The inputs [1, T, ...], by keyword.
    others: dict
    boundaries: list
    memory: torch.Tensor  # The pool is every other row of this.
    slots: dict = field(default_factory=dict)  # Lists, by keyword.
    dense: bool = False  # Whether the sequences, of one length, are the rows of a batch.

    @property
    def dtype(self):
        return next(iter(self.tokens.values())).dtype

    def op(self, phase):
        if self.kind == "convolution":
            return _update if phase == "decode" else deltarelay.causal_conv1d
        return (DECODERS if phase == "decode" else cases.OPS)[self.kind]

    def arguments(self):
        """With a copy of the memory, which comes second."""
        memory, tensor = self.memory.clone(), partial(torch.tensor, device=self.memory.device)
        slots = {name: tensor(value) if isinstance(value, list) else value for name, value in self.slots.items()}
        tokens = self.tokens | {"cu_seqlens": tensor(self.boundaries, dtype=torch.int32)}
        if self.dense:
            tokens = {name: x[0].unflatten(0, (len(self.boundaries) - 1, -1)) for name, x in self.tokens.items()}
        return tokens | self.others | slots | {"initial_state": memory[::2]}, memory


def make_case(device, kind, lengths, slots=12, dtype="float32", padding=0, v_first=False, **sizes):
    if kind == "convolution":
        case = convolution_cases.make_case(device, lengths, dtype=dtype, padding=padding, **{"channels": 264} | sizes)
        names, others, state = ("x", "residual"), {"activation": "silu"}, case.inputs.pop("initial_state")
        state = state.to(cases.DTYPES[dtype])
    else:
        case = cases.make_case(device, kind, lengths, dtype=dtype, padding=padding, **sizes)
        names, others, state = cases.TOKEN_INPUTS, {"state_v_first": v_first}, case.inputs.pop("initial_state")
    memory = torch.randn(2 * slots, *state.shape[1:], generator=torch.Generator().manual_seed(1)).to(state)
    if v_first:  # For the convolution, the channels come last in memory.
        memory = memory.mT.contiguous().mT if kind == "convolution" else memory.mT.contiguous()
    tokens = {name: case.inputs.pop(name) for name in names}
    return PoolCase(kind, tokens, others | case.inputs, case.boundaries, memory)


def advance(case, begin, end, state):
    """The oracle's output [tokens, ...] and state."""
    tokens = {name: x[:, begin:end].cpu() for name, x in case.tokens.items()}
    if case.kind == "convolution":
        y, state = oracle.causal_conv(tokens["x"][0], case.others["weight"].cpu(), [0, end - begin], state[None])
        return torch.nn.functional.silu(y + case.others["bias"].cpu()) + tokens["residual"][0], state[0]
    turn = torch.Tensor.mT.__get__ if case.others["state_v_first"] else torch.Tensor.clone
    output, state = oracle.delta_rule(**tokens, initial_state=turn(state)[None])
    return output[0], turn(state[0])


def expected(case):
    """The output, the memory, and the rows of it that are written."""
    memory, written, get = case.memory.cpu().double(), [], case.slots.get
    output = torch.zeros(case.tokens["x" if case.kind == "convolution" else "v"].shape[1:], dtype=torch.float64)
    for index, (begin, end) in enumerate(pairwise(case.boundaries)):
        slot = get("state_indices")[index]
        if isinstance(slot, list):
            stops = dict(zip(range(begin + 1, end + 1), ([each] for each in slot), strict=False))
            slot = slot[get("num_accepted_tokens")[index] - 1 if get("num_accepted_tokens") else 0]
        else:
            every, row = get("checkpoint_every", 1), get("checkpoint_indices", {index: []})[index]
            stops = dict(zip(range(begin + every, end + 1, every), ([each] for each in row), strict=False))
            stops.setdefault(end, []).append(slot)
        if slot < 0:
            continue
        state = memory[2 * slot].clone()
        if not get("has_initial_state", {index: True})[index]:
            state.zero_()
        for start, stop in pairwise([begin, *stops]):
            if stop > start:
                output[start:stop], state = advance(case, start, stop, state)
            for row in (2 * each for each in stops[stop] if each >= 0):
                memory[row] = state
                written.append(row)
    return output, memory, written


def actual(case, phase, op=None):
    arguments, memory = case.arguments()
    output, _ = (op or case.op(phase))(**arguments)
    return output.flatten(0, 1), memory


def check(case, phase):
    want_output, want_memory, written = expected(case)
    allowed = limit("output", case.dtype, "persistent")
    kept = [row for row in range(len(want_memory)) if row not in written]
    for label, (output, memory) in cases.on_every_kernel(case.memory.device, lambda: actual(case, phase)).items():
        errors = {f"slot {row // 2}": oracle.relative_error(memory[row], want_memory[row]) for row in written}
        errors["output"] = oracle.relative_error(output, want_output)
        assert max(errors.values()) <= allowed, f"{label}: {errors}"
        assert not output.cpu()[want_output.flatten(1).eq(0).all(1)].any(), f"{label}: padding is not zero"
        torch.testing.assert_close(memory[kept], case.memory[kept], rtol=0, atol=0, equal_nan=True)
