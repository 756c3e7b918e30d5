"""With `batch_invariant`, a document's bits do not depend on what it is packed with."""

from dataclasses import replace

import pytest
import torch

import cases
import convolution_cases
import deltarelay
import pool_cases
from cases import TOKEN_INPUTS, assert_same_bits, on_every_kernel
from deltarelay import _native
from deltarelay._context import context_over


def lengths_on(device):
    """A GPU would otherwise cut the long documents."""
    return [37, 9000, 1, 0, 4096, 4097, 64] if device == "cuda" else [37, 700, 1, 0, 213, 64]


def alone(case, index, by_token):
    """The case of one document, and the function that finds its results among those of all."""
    begin, end = case.boundaries[index : index + 2]

    def part(name, x):
        return x[:, begin:end] if name in by_token else x[index : index + 1] if name.endswith("state") else x

    single = replace(
        case,
        inputs={name: part(name, x).clone() for name, x in case.inputs.items()},
        boundaries=[0, end - begin],
        grad_output=case.grad_output[:, begin:end].clone(),
        grad_final_state=case.grad_final_state[index : index + 1],
    )
    own = {*by_token, "output", "final_state", "initial_state"}
    by_token = {*by_token, "output", *(f"d{name}" for name in by_token)}
    return single, lambda results: {name: part(name, x) for name, x in results.items() if {name, name[1:]} & own}


def check(case, actual, by_token):
    def compare():
        together = actual(case)
        for index in range(len(case.boundaries) - 1):
            single, select = alone(case, index, by_token)
            assert_same_bits(actual(single), select(together))

    on_every_kernel(case.grad_output.device, compare)


@pytest.mark.parametrize(("dtype", "regime"), [("bf16", "mixed"), ("bf16", "steep"), ("float32", "typical")])
def test_the_recurrence(device, rule, dtype, regime):
    case = cases.make_case(device, rule, lengths_on(device), regime, heads=(2, 4), dtype=dtype, padding=3)
    cases.fuse_norm(case)
    case.options["batch_invariant"] = True
    check(case, cases.actual, TOKEN_INPUTS)


def test_the_recurrence_in_a_dense_batch_and_on_more_threads(device, rule):
    length = max(lengths_on(device))
    case = cases.make_case(device, rule, [length] * 3, "mixed", heads=(1, 1))
    case.options["batch_invariant"] = True
    single, select = alone(case, 1, TOKEN_INPUTS)
    dense = cases.as_dense_batch(case)
    rows = {name: x if "state" in name else x.flatten(0, 1)[None] for name, x in cases.actual(dense).items()}
    threads = torch.get_num_threads()
    torch.set_num_threads(4)  # One document is then cut into strips and segments.
    try:
        assert_same_bits(cases.actual(single), select(rows))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", ["float32", "bf16"])
@pytest.mark.parametrize("width", [4, 5])
def test_the_convolution(device, dtype, width):
    case = convolution_cases.make_case(device, lengths_on(device), 264, width, dtype, padding=3)
    check(case, lambda each: convolution_cases.actual(each, batch_invariant=True), ("x", "residual"))


@pytest.mark.parametrize("kind", pool_cases.KINDS)
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_pool(device, kind, phase):
    lengths = lengths_on(device)[:3] if phase == "prefill" else [2, 3, 1]
    case = pool_cases.make_case(device, kind, lengths, dtype="bf16")
    case.slots = {"state_indices": [0, 1, 2]}
    if phase == "prefill":
        case.slots |= {"checkpoint_indices": [[3], [4], [5]], "checkpoint_every": lengths[1] - 100}
        case.others["batch_invariant"] = True
    begin, end = case.boundaries[1:3]
    single = replace(
        case,
        tokens={name: x[:, begin:end].clone() for name, x in case.tokens.items()},
        boundaries=[0, end - begin],
        slots={name: value[1:2] if isinstance(value, list) else value for name, value in case.slots.items()},
    )
    (output, memory), (own_output, own_memory) = pool_cases.actual(case, phase), pool_cases.actual(single, phase)
    assert torch.equal(output[begin:end], own_output)
    assert torch.equal(memory[[2, 8]], own_memory[[2, 8]])


def test_a_context_is_refused(rule):
    context = context_over(_native.thread_communicators(1, 30)[0], torch.tensor([0, 5]))
    inputs, options = cases.make_case("cpu", rule, [5]).inputs, {"cp_context": context, "batch_invariant": True}
    with pytest.raises(ValueError, match="batch_invariant must be off under a context"):
        cases.OPS[rule](**inputs, **options)
    with pytest.raises(ValueError, match="batch_invariant must be off under a context"):
        deltarelay.causal_conv1d(torch.ones(1, 5, 2), torch.ones(2, 4), **options)
