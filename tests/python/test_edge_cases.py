"""Kinds of input that have broken other implementations of the chunked recurrences."""

import pytest
import torch

from cases import (
    OPS,
    TOKEN_INPUTS,
    actual,
    assert_same_bits,
    assert_within_limits,
    check,
    fuse_gate,
    fuse_norm,
    make_case,
    on_every_kernel,
    on_first_axis,
    with_extreme_gate,
)

TOKEN_RESULTS = ("output", *(f"d{name}" for name in TOKEN_INPUTS))


@pytest.mark.usefixtures("much_memory")
def test_more_documents_than_a_grid_dimension(device, rule):
    size = 128 if device == "cuda" else 8
    case = make_case(device, rule, [1] * 2048, "typical", heads=(32, 32), sizes=(size, size), states=False)
    q, k, v, beta = (case.inputs[name].double().requires_grad_() for name in ("q", "k", "v", "beta"))
    output = (beta * (q * k).sum(-1))[..., None] * v
    gradients = torch.autograd.grad(output, (q, k, v, beta), case.grad_output)
    names = ("output", "dq", "dk", "dv", "dbeta")

    def run():
        leaves = {name: tensor.detach().requires_grad_(name != "g") for name, tensor in case.inputs.items()}
        result, _ = OPS[rule](**leaves, scale=1.0, cu_seqlens=torch.arange(2049, device=device))
        result.backward(case.grad_output)
        return {"output": result.detach()} | {name: leaves[name[1:]].grad for name in names[1:]}

    runs = on_every_kernel(device, run)
    assert_within_limits(case, runs, dict(zip(names, (output, *gradients), strict=True)))


@pytest.mark.parametrize(("lengths", "padding"), [([0, 5, 0], 0), ([0], 0), ([0], 7), ([], 0), ([], 7)], ids=str)
def test_empty_documents_pass_their_state_through(device, rule, lengths, padding):
    case = make_case(device, rule, lengths, padding=padding)
    fuse_gate(case)
    empty = [index for index, length in enumerate(lengths) if length == 0]
    for got in on_every_kernel(device, lambda: actual(case)).values():
        assert torch.equal(got["final_state"][empty], case.inputs["initial_state"][empty])
        assert torch.equal(got["dinitial_state"][empty], case.grad_final_state[empty])
        if sum(lengths) == 0:
            assert not any(got[name].any() for name in (*TOKEN_RESULTS, "dA_log", "ddt_bias"))


def test_empty_batch(device, rule):
    inputs = {name: tensor[:0].requires_grad_() for name, tensor in make_case(device, rule, [5]).inputs.items()}
    output, final_state = OPS[rule](**inputs, output_final_state=True)
    output.sum().backward()
    assert (output.shape, final_state.shape) == ((0, 5, 2, 128), (0, 2, 128, 128))
    assert inputs["q"].grad.shape == inputs["q"].shape


@pytest.mark.parametrize("dtype", ["float32", "bf16"])
def test_padding_is_written_as_zero_and_never_read(device, rule, dtype):
    case = make_case(device, rule, [100], heads=(3, 6), dtype=dtype, padding=28)
    fuse_norm(case)
    fuse_gate(case)
    for tensor in (*(case.inputs[name] for name in TOKEN_INPUTS), case.grad_output):
        tensor[:, 100:] = torch.nan
    for got in check(case).values():
        assert not any(got[name][:, 100:].any() for name in TOKEN_RESULTS)


@pytest.mark.parametrize("dtype", ["float32", "bf16"])
@pytest.mark.parametrize("gate", ["minus_5", "alternating", "minus_infinity", "zero"])
def test_extreme_gates(device, rule, gate, dtype):
    case = make_case(device, rule, [64, 80], "persistent" if gate == "zero" else "steep", dtype=dtype)
    with_extreme_gate(case, gate)
    check(case)


def test_beta_at_the_ends_of_its_range(device, rule):
    case = make_case(device, rule, [100], "typical", dtype="float32")
    case.inputs["beta"][:, 0::3], case.inputs["beta"][:, 1::3] = 0, 2
    check(case)


@pytest.mark.parametrize("length", [1.0, 10.0])
def test_parallel_keys_return_the_values(device, rule, length):
    case = make_case(device, rule, [64], "repeated", states=False)
    on_first_axis(case, length)
    case.options["use_qk_l2norm_in_kernel"] = length != 1
    runs = on_every_kernel(device, lambda: {"output": actual(case)["output"]})
    assert_within_limits(case, runs, {"output": case.inputs["v"]})


def test_no_state_leaks_into_the_next_document(device, rule):
    case = make_case(device, rule, [1, 1], states=False)
    on_first_axis(case)
    case.inputs["beta"].fill_(0.5)
    case.inputs["v"][:, 0], case.inputs["v"][:, 1] = 1, 0
    for got in on_every_kernel(device, lambda: actual(case)).values():
        assert (got["output"][:, 0] == 0.5).all()
        assert not got["output"][:, 1].any()


def test_no_gradient_crosses_a_boundary(device, rule):
    case = make_case(device, rule, [37, 70, 30])
    case.grad_output[:, :37] = case.grad_output[:, 107:] = 0
    case.grad_final_state[::2] = 0
    for got in on_every_kernel(device, lambda: actual(case)).values():
        for name in TOKEN_RESULTS[1:]:
            assert got[name][:, 37:107].any()
            assert not got[name][:, :37].any()
            assert not got[name][:, 107:].any()


def test_the_same_call_gives_the_same_bits(device, rule):
    tokens, heads, repeats = (4096, (16, 64), 100) if device == "cuda" else (200, (1, 4), 3)
    case = make_case(device, rule, [64], heads=heads, dtype="fp16", states=False)
    case.inputs["g"].zero_()
    case.inputs = {name: torch.cat([x] * 64, 1)[:, :tokens] for name, x in case.inputs.items()}
    case.grad_output, case.boundaries = case.inputs["v"], None

    def repeat():
        first = actual(case)
        agreements = []
        for _ in range(repeats):
            agreements += [(tensor == first[name]).all() for name, tensor in actual(case).items()]
        assert torch.stack(agreements).all()

    on_every_kernel(device, repeat)


def test_threads_do_not_change_the_bits(rule):
    case = make_case("cpu", rule, [200, 70], heads=(1, 3))
    fuse_gate(case)
    want, threads = actual(case), torch.get_num_threads()
    try:
        for count in (1, 3, 8):
            torch.set_num_threads(count)
            assert_same_bits(actual(case), want)
    finally:
        torch.set_num_threads(threads)
