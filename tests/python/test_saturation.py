"""Gates and activations far beyond the range of their exponentials."""

from functools import partial

import pytest
import torch

import calls
import cases
import convolution_cases
import row_cases
from deltarelay import gated_rms_norm
from test_mixer import BOUNDARIES, assert_close, by_the_oracle, make_inputs, mixer, with_gradients

# A_log of the second head, what is added to its g, and the lower bound.
GATES = {
    "step": (100, 6, -5),
    "flat": (-200, 0, -5),
    "huge_argument": (0, 1e38, -5),
    "forgets_all": (100, 0, None),
    "forgets_nothing": (100, -1e4, None),
    "huge_rate_of_tiny_softplus": (100, -100, None),
    "no_rate": (-200, 1e20, None),
    "huge_softplus": (10, 1e38, None),
}


def saturate(case, gate):
    """The first head stays ordinary, and sets the size of each gradient."""
    a_log, shift, lower_bound = GATES[gate]
    cases.fuse_gate(case, lower_bound)
    case.inputs["A_log"][1] = a_log
    case.inputs["g"][:, :, 1] += shift


@pytest.mark.parametrize("gate", GATES)
def test_gates(device, rule, gate):
    """float16 reaches Hopper's kernels."""
    dtype = "fp16" if device == "cuda" else "float32"
    for phase in ("training", "decoding"):
        changes = [partial(saturate, gate=gate)]
        calls.check(calls.make_call(device, f"{rule}-{phase}", [70], dtype=dtype, changes=changes, regime="mixed"))


@pytest.mark.parametrize("dtype", ["float32", "bf16"])
def test_a_step_has_no_gradient_even_at_its_edge(device, rule, dtype):
    case = cases.make_case(device, rule, [70], "typical", dtype=dtype)
    cases.fuse_gate(case, -5, bias=False)
    case.inputs["g"] += 5
    case.inputs["A_log"].fill_(100)
    case.inputs["g"][:, ::5] = 0
    case.inputs["g"][:, 3::11] = -torch.inf
    want = cases.expected(case) | {name: torch.zeros_like(case.inputs[name[1:]]) for name in ("dg", "dA_log")}
    cases.assert_within_limits(case, cases.on_every_kernel(device, lambda: cases.actual(case)), want)


def test_a_step_in_the_mixer(device, rule):
    inputs = make_inputs("cpu", rule)
    inputs["A_log"][1] = 100
    options = {"scale": 0.1, "allow_neg_eigval": True, "lower_bound": -5, "eps": 1e-3, "activation": "sigmoid"}
    op = mixer(cu_seqlens=torch.tensor(BOUNDARIES, device=device), **options)
    got = with_gradients(op, {name: x.to(device) for name, x in inputs.items()})
    assert_close(got, with_gradients(by_the_oracle, inputs))


def with_extremes(x):
    """Every seventh element is far from 0."""
    flat = x.view(-1)[::7]
    flat.copy_(torch.tensor([100, -100, 3e4, -3e4]).repeat(len(flat))[: len(flat)])


@pytest.mark.parametrize("phase", ["training", "decoding"])
def test_beta(device, rule, phase):
    changes = [cases.fuse_beta, lambda case: with_extremes(case.inputs["beta"])]
    calls.check(calls.make_call(device, f"{rule}-{phase}", [70], changes=changes, regime="typical"))


def test_the_convolution(device):
    case = convolution_cases.make_case(device, [70])
    with_extremes(case.inputs["bias"])
    convolution_cases.assert_right(case, {device: convolution_cases.actual(case)})


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_the_gated_norm(device, activation):
    x, gate, grad_output, weight = row_cases.normal(device, torch.float32, *[(9, 128)] * 3, (128,))
    with_extremes(gate)
    row_cases.check(gated_rms_norm, {"x": x, "gate": gate, "weight": weight}, grad_output, activation=activation)
