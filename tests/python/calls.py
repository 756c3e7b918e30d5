"""One form for a call of any op on packed documents, so that a test is written once for all of them."""

from dataclasses import dataclass, field, replace
from itertools import pairwise

import torch

import attention_cases
import cases
import convolution_cases
import deltarelay
import oracle
from deltarelay._cli.error_limits import limit
from pool_cases import DECODERS
from ranks import BY_TOKEN

RECURRENCES = [
    f"{rule}-{phase}" for rule in cases.OPS for phase in ("training", "decoding", "prefill", "summaries", "transitions")
]
OPS = [*RECURRENCES, "convolution-training", "convolution-decoding", "convolution-prefill", "attention-training"]
TRAINING = [op for op in OPS if op.endswith("training")]

# The dimension of each tensor that runs over tokens, or over documents. Any other is a parameter or its gradient.
DIMS = dict.fromkeys((*BY_TOKEN, *cases.TOKEN_INPUTS, "x", "residual", "grad_output"), 1)
DIMS |= dict.fromkeys(("initial_state", "final_state", "grad_final_state", "dinitial_state", "S", "M", "G"), 0)


@dataclass
class Call:
    mixer: str
    phase: str
    tensors: dict  # Inputs and incoming gradients. Tokens are [1, T, ...], and states [N, ...].
    boundaries: list
    regime: str  # Whose limits apply.
    options: dict = field(default_factory=dict)
    dense: bool = False  # Whether the documents, of one length, go in as the rows of a batch.

    @property
    def values(self):
        return self.tensors["x" if self.mixer == "convolution" else "v"]

    def with_tensors(self, change):
        """`change` takes a name and a tensor."""
        return replace(self, tensors={name: change(name, x) for name, x in self.tensors.items()})

    def part(self, tensors, begin, end):
        """What inputs or results hold for the documents from `begin` up to `end`."""
        ranges = [(begin, end - begin), (self.boundaries[begin], self.boundaries[end] - self.boundaries[begin])]
        return {name: x.narrow(DIMS[name], *ranges[DIMS[name]]) for name, x in tensors.items() if name in DIMS}


def make_call(
    device, op, lengths, heads=(1, 2), sizes=(128, 128), dtype="bf16", states=True, padding=0, changes=(), **others
):
    """`changes` are applied to a recurrence's case. `others` are a regime, a width, or attention's options."""
    mixer, phase = op.split("-")
    if mixer == "attention":
        case = attention_cases.make_case("cpu", lengths, None, heads[::-1], sizes, dtype, padding, **others)
        tensors = {name: x[None] for name, x in (case.inputs | {"grad_output": case.grad_output}).items()}
        call = Call(mixer, phase, tensors, case.query_boundaries, "typical", case.options)
        return call.with_tensors(lambda _, x: x.to(device))

    if mixer == "convolution":
        channels = heads[1] * sizes[1]
        case = convolution_cases.make_case(
            "cpu", lengths, channels, dtype=dtype, options=states, padding=padding, **others
        )
        regime, options = "typical", {"activation": case.activation}
    else:
        states &= phase not in ("summaries", "transitions")
        case = cases.make_case(
            "cpu", mixer, lengths, heads=heads, sizes=sizes, dtype=dtype, states=states, padding=padding, **others
        )
        for change in changes:
            change(case)
        regime, options = case.regime, case.options
    tensors = dict(case.inputs)
    if phase in ("training", "summaries"):
        tensors["grad_output"] = case.grad_output
    if phase == "training" and case.grad_final_state is not None:
        tensors["grad_final_state"] = case.grad_final_state
    return Call(mixer, phase, tensors, case.boundaries, regime, options).with_tensors(lambda _, x: x.to(device))


def _expected_of_a_recurrence(call, inputs, grad_output, grad_final_state):
    options = {name: value for name, value in call.options.items() if name != "chunk_size"}
    case = cases.Case(call.mixer, call.regime, inputs, call.boundaries, grad_output, grad_final_state, options)
    if call.phase not in ("summaries", "transitions"):
        return cases.expected(case)
    documents = [
        oracle.state_summary(*(inputs[name][:, begin:end] for name in ("k", "v", "g", "beta")))
        for begin, end in pairwise(call.boundaries)
    ]
    state, transition = map(torch.cat, zip(*documents, strict=True))
    if call.phase == "transitions":
        return {"M": transition}
    inputs["initial_state"] = torch.zeros_like(state)
    return {"S": state, "M": transition, "G": cases.expected(case)["dinitial_state"]}


def expected(call):
    """The oracle runs on the host, where a token costs no launches."""
    inputs = {name: x.cpu() for name, x in call.tensors.items()}
    grad_output = inputs.pop("grad_output", torch.zeros(call.values.shape))
    grad_final_state = inputs.pop("grad_final_state", None)
    if call.mixer == "attention":
        inputs = {name: x[0] for name, x in inputs.items()}
        case = attention_cases.Case(inputs, grad_output[0], call.boundaries, call.boundaries, call.options)
        return {name: x[None] for name, x in attention_cases.expected(case).items()}
    if call.mixer == "convolution":
        if grad_final_state is None:
            grad_final_state = torch.zeros(len(call.boundaries) - 1, *inputs["weight"].shape)
        results = convolution_cases.expected(
            convolution_cases.ConvolutionCase(
                inputs, call.boundaries, call.options["activation"], grad_output, grad_final_state
            )
        )
    else:
        results = _expected_of_a_recurrence(call, inputs, grad_output, grad_final_state)
    return {name: x for name, x in results.items() if call.phase == "training" or not name.startswith("d")}


def _chunked(call):
    return deltarelay.causal_conv1d if call.mixer == "convolution" else cases.OPS[call.mixer]


def _training(call, tensors, **arguments):
    incoming = {name: tensors.pop(f"grad_{name}") for name in ("output", "final_state") if f"grad_{name}" in tensors}
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    if call.mixer == "attention":
        arguments["cu_seqlens_q"] = arguments.pop("cu_seqlens")
        parts = deltarelay.varlen_attention(*(x.squeeze(0) for x in leaves.values()), **arguments, return_stats=True)
        results = {name: x[None] for name, x in zip(("output", "row_max", "row_sum"), parts, strict=True)}
    else:
        parts = _chunked(call)(**leaves, **arguments, output_final_state=True)
        results = dict(zip(("output", "final_state"), parts, strict=True))
    gradients = torch.autograd.grad(
        [results[name] for name in incoming], list(leaves.values()), list(incoming.values())
    )
    results |= {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {name: x.detach() for name, x in results.items()}


def _take_pool(call, tensors):
    """The call overwrites it, so it is a copy."""
    if "initial_state" in tensors:
        return tensors.pop("initial_state").clone()
    values = call.values
    shape = (
        tensors["weight"].shape if "weight" in tensors else (values.shape[2], tensors["k"].shape[3], values.shape[3])
    )
    return torch.zeros(len(call.boundaries) - 1, *shape, device=values.device)


def _decoding(call, tensors, **arguments):
    if call.mixer == "convolution":
        pool = _take_pool(call, tensors)
        output, final_state = deltarelay.causal_conv1d_update(cache=pool, **tensors, **arguments)
    else:
        output, final_state = DECODERS[call.mixer](**tensors, **arguments, output_final_state=True)
    return {"output": output, "final_state": final_state}


def _prefill(call, tensors, **arguments):
    pool = _take_pool(call, tensors)
    slots = torch.arange(len(pool), device=pool.device)
    output, _ = _chunked(call)(**tensors, **arguments, initial_state=pool, state_indices=slots)
    return {"output": output, "final_state": pool}


def _summaries(_call, tensors, scale=None, **arguments):
    q, k, v, g, beta, grad_output = (tensors[name] for name in (*cases.TOKEN_INPUTS, "grad_output"))
    state, transition = deltarelay.state_summary(k, v, g, beta, **arguments)
    gradient = deltarelay.state_gradient_summary(q, k, g, beta, grad_output, scale, **arguments)
    return {"S": state, "M": transition, "G": gradient}


def _transitions(_call, tensors, **arguments):
    """Each document's last, which is the product of all that its chunks give."""
    transitions, offsets = deltarelay.chunk_transitions(tensors["k"], tensors["g"], tensors["beta"], **arguments)
    return {"M": transitions[offsets[1:] - 1]}


_PHASES = {
    "training": _training,
    "decoding": _decoding,
    "prefill": _prefill,
    "summaries": _summaries,
    "transitions": _transitions,
}


def _with_tokens(tensors, change):
    return {name: change(x) if DIMS.get(name) == 1 else x for name, x in tensors.items()}


def actual(call, context=None, cu_seqlens=None):
    """The results of this rank, where there is a context."""
    run = _PHASES[call.phase]
    if context is not None:
        return run(call, _with_tokens(call.tensors, context.shard), **call.options, cu_seqlens=None, cp_context=context)
    if call.dense:
        rows = _with_tokens(call.tensors, lambda x: x[0].unflatten(0, (len(call.boundaries) - 1, call.boundaries[1])))
        return _with_tokens(run(call, rows, **call.options), lambda x: x.flatten(0, 1)[None])
    if cu_seqlens is None:
        cu_seqlens = torch.tensor(call.boundaries, device=call.values.device)
    return run(call, dict(call.tensors), **call.options, cu_seqlens=cu_seqlens)


def on_every_kernel(call, compute=actual):
    """`compute(call)` by kernel. On a GPU, the convolution and decoding have only one family."""
    if call.values.is_cuda and (call.mixer == "convolution" or call.phase == "decoding"):
        with cases.poisoned_allocations():
            return {"cuda": compute(call)}
    return cases.on_every_kernel(call.values.device, lambda: compute(call))


def _error(got, want, floor):
    """Relative to `want`, or to `floor` where that is larger. A result that vanishes is measured against ones."""
    if got.shape != want.shape:
        return torch.inf
    want = want.to(got.device, torch.float64)
    difference = torch.where(got == want, 0, got - want).norm()  # The maximum of a row without keys is -inf.
    size = want.nan_to_num(neginf=0).norm().item()
    return difference.item() / max(size if size > 1e-12 else max(want.numel(), 1) ** 0.5, floor)


def assert_right(call, runs, want, margin=1, floors=None):
    """`runs` maps a label to named results. A failure shows every error of every run, with * on those too large."""
    lines = []
    for label, got in runs.items():
        assert got.keys() == want.keys()
        cells = []
        for name, x in got.items():
            exact_inputs = call.values.dtype == torch.float32 or name.startswith("row")
            allowed = margin * limit(name, x.dtype if exact_inputs else call.values.dtype, call.regime)
            error = _error(x, want[name], (floors or {}).get(name, 0))
            cells.append(f"{name} {error:.1e}{'' if error <= allowed else '*'}")
        lines.append(f"{label}: {'  '.join(cells)}")
    if any("*" in line for line in lines):
        raise AssertionError("\n".join(["relative errors", *lines]))


def check(call):
    runs = on_every_kernel(call)
    assert_right(call, runs, expected(call))
    return runs
