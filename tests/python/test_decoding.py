"""`fused_recurrent_*` and `causal_conv1d_update` as FLA has them, without slots."""

import pytest
import torch

import cases
import convolution_cases
import deltarelay
import oracle
from cases import assert_same_bits, assert_within_limits, fuse_beta, fuse_gate, fuse_norm, make_case, on_every_kernel
from deltarelay._cli.error_limits import FLOAT32
from pool_cases import DECODERS


def decoded(case):
    boundaries = None if case.boundaries is None else torch.tensor(case.boundaries, device=case.device)
    results = DECODERS[case.rule](**case.inputs, **case.options, cu_seqlens=boundaries, output_final_state=True)
    return dict(zip(("output", "final_state"), results, strict=True))


def check(case):
    want = {name: x for name, x in cases.expected(case).items() if not name.startswith("d")}
    assert_within_limits(case, on_every_kernel(case.device, lambda: decoded(case)), want)


@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize("sizes", [(128, 128), (96, 192), (256, 36), (1, 1), (131, 67)])
def test_every_size_in_both_layouts(device, rule, sizes, v_first):
    case = make_case(device, rule, [1, 0, 5, 2], heads=(2, 4), sizes=sizes, dtype="float32", padding=3)
    if v_first:
        case.options["state_v_first"] = True
        case.inputs["initial_state"] = case.inputs["initial_state"].mT.contiguous()
        case.grad_final_state = case.grad_final_state.mT
    check(case)


@pytest.mark.parametrize("dtype", ["float32", "bf16", "fp16"])
@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_fused_activations(device, rule, dtype, lower_bound):
    case = make_case(device, rule, [3, 1, 9], sizes=(64, 48), dtype=dtype)
    fuse_norm(case)
    fuse_beta(case, allow_neg_eigval=lower_bound is None)
    fuse_gate(case, lower_bound)
    case.options["scale"] = 0.5
    check(case)


@pytest.mark.parametrize("regime", ["persistent", "steep", "repeated"])
def test_errors_do_not_pile_up(device, rule, regime):
    case = make_case(device, rule, [1024], regime, heads=(1, 1), sizes=(32, 16), dtype="float32", states=False)
    if regime == "steep":
        case.inputs["g"][:, 500] = -torch.inf
    check(case)


def test_a_dense_batch_with_any_strides(device, rule):
    case = make_case(device, rule, [2, 2, 2], sizes=(32, 48))
    want = decoded(case)
    for name in cases.TOKEN_INPUTS:
        rows = case.inputs[name][0].unflatten(0, (3, 2))
        case.inputs[name] = torch.stack([rows, rows], -1).transpose(0, 1).contiguous().transpose(0, 1)[..., 0]
    case.boundaries = None
    got = decoded(case)
    assert_same_bits(got | {"output": got["output"].view(want["output"].shape)}, want)
    case.inputs["initial_state"] = case.inputs["initial_state"].mT.contiguous().mT
    assert oracle.relative_error(decoded(case)["final_state"], want["final_state"]) < 1e-6


def test_the_gates_of_gdn_are_optional(device):
    q, k, v, gk, beta, _ = make_case(device, "kda", [6], "typical", sizes=(16, 16), dtype="float32").inputs.values()
    g, op = gk[..., 0], deltarelay.fused_recurrent_gated_delta_rule
    for got, (decay, strength) in (
        (op(q, k, v), (torch.zeros_like(g), torch.ones_like(beta))),
        (op(q, k, v, None, gk, None, beta), (gk, beta)),
        (op(q, k, v, g, gk, None, beta), (gk + g[..., None], beta)),
    ):
        assert got[1] is None
        assert oracle.relative_error(got[0], oracle.delta_rule(q, k, v, decay, strength)[0]) < FLOAT32
    for arguments, message in (
        ({"gv": v}, "gv must be None"),
        ({"g": g[:, :1], "gk": gk}, r"g must have shape \[B, T, HV\] = \[1, 6, "),
        ({"g": g, "gk": gk[..., :1]}, r"gk must have shape \[B, T, HV, K\]"),
        ({"g": g, "gk": [0.0]}, "gk must be a tensor, got list"),
        ({"use_beta_sigmoid_in_kernel": True}, "beta must be a tensor with use_beta_sigmoid_in_kernel"),
    ):
        with pytest.raises((ValueError, TypeError), match=f"^fused_recurrent_gated_delta_rule: {message}"):
            op(q, k, v, **arguments)


def test_gradients_come_from_the_chunked_kernels(rule, monkeypatch):
    case = make_case("cpu", rule, [5, 2], sizes=(16, 16))
    want = cases.actual(case)
    monkeypatch.setitem(cases.OPS, rule, lambda cp_context, **arguments: DECODERS[rule](**arguments))
    assert_same_bits(cases.actual(case), want)


@pytest.mark.parametrize("shape", [(3, 300), (1, 3, 300), (3, 1, 300)])
@pytest.mark.parametrize("dtype", ["float32", "bf16"])
def test_the_update_takes_one_token_in_three_shapes(device, shape, dtype):
    case = convolution_cases.make_case(device, [1, 1, 1], channels=300, dtype=dtype)
    x, weight, bias, residual, state = case.inputs.values()
    cache = state.to(x.dtype)
    want = deltarelay.causal_conv1d(x.view(3, 1, -1), weight, bias, residual.view(3, 1, -1), cache, True, "silu")
    output, returned = deltarelay.causal_conv1d_update(x.view(shape), cache, residual.view(shape), weight, bias, "silu")
    assert returned is cache
    torch.testing.assert_close(output, want[0].view(shape))
    assert torch.equal(cache.float(), want[1])


def test_only_the_backward_of_an_update_is_an_error():
    cache, weight = torch.ones(2, 3, 4), torch.ones(3, 4, requires_grad=True)
    saved_cache = (cache * weight).sum()
    output, _ = deltarelay.causal_conv1d_update(torch.ones(2, 3), cache, weight=weight)
    assert output.tolist() == [[4, 4, 4]] * 2
    with pytest.raises(RuntimeError, match="causal_conv1d_update: a call that overwrites its states has no gradient"):
        output.sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved_cache.backward()
