"""float16 inputs that fit their type, as the right results do, while values inside a kernel would not."""

import pytest
import torch

import cases

LENGTHS = {"cpu": 70, "cuda": 600}


def zero_keys(case):
    case.inputs["k"][:, ::97] = 0
    case.inputs["v"] *= 40
    case.grad_output /= 16
    case.grad_final_state /= 16


def short_keys(case):
    case.inputs["k"].copy_(1e-3 * torch.nn.functional.normalize(case.inputs["k"].float(), dim=-1))
    case.inputs["beta"].fill_(1)


def short_queries(case):
    case.inputs["q"] *= 1e-4
    case.inputs["k"][:, 1::2] *= 1e-3


def long_rows(case):
    for name in "qk":
        case.inputs[name] *= 5e3
    case.grad_output *= 5e3


def large_state_entry(case):
    case.inputs["initial_state"][0, :, 3, 5] = 7e4


def tiny_state_gradient(case):
    case.grad_output.zero_()
    case.grad_final_state *= 1e-7


def large_values(case):
    case.inputs["v"] *= 1e4
    case.grad_output /= 1e3


def tiny_values(case):
    case.inputs["v"] *= 1e-6
    case.inputs["initial_state"] *= 1e-6
    case.grad_output *= 1e4


def large_gradients(case):
    case.inputs["v"] /= 8
    case.grad_output *= 1e4


def tiny_gradients(case):
    case.grad_output *= 1e-6
    case.grad_final_state *= 1e-6


CHANGES = [
    zero_keys,
    short_keys,
    short_queries,
    long_rows,
    large_state_entry,
    tiny_state_gradient,
    large_values,
    tiny_values,
    large_gradients,
    tiny_gradients,
]


def check(case):
    """Leaves out the float16 results that are mostly subnormal."""
    runs, want = cases.on_every_kernel(case.device, lambda: cases.actual(case)), cases.expected(case)
    for name in ("output", "dq", "dk", "dv", "dbeta"):
        if want[name].square().mean().sqrt() < torch.finfo(torch.float16).tiny:
            for results in (want, *runs.values()):
                del results[name]
    cases.assert_within_limits(case, runs, want)


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_recurrence(device, rule, change):
    """A GPU cuts the first document into ranges."""
    case = cases.make_case(device, rule, [LENGTHS[device], 30], "typical", dtype="fp16")
    cases.fuse_norm(case)
    change(case)
    check(case)


def test_each_document_and_head_has_its_own_range(device, rule):
    """With a gate, whose parameters add up gradients from all documents."""
    case = cases.make_case(device, rule, [70, 0, 70], "mixed", heads=(2, 2), dtype="fp16")
    cases.fuse_gate(case)
    case.inputs["v"][:, :70, 0] *= 5e3
    case.grad_output[:, :70, 0] /= 5e3
    case.grad_final_state[0, 0] /= 5e3
    runs = cases.on_every_kernel(device, lambda: cases.actual(case))
    want = cases.expected(case)
    for results in (want, *runs.values()):
        results["output"][:, :70, 0] /= 5e3
        results["final_state"][0, 0] /= 5e3
    cases.assert_within_limits(case, runs, want)
