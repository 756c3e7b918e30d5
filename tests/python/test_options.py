"""Each option changes what the oracle gives, so a test here fails if the option is ignored."""

import inspect

import pytest
import torch

from cases import (
    OPS,
    actual,
    assert_same_bits,
    check,
    fuse_beta,
    fuse_gate,
    fuse_norm,
    make_case,
    on_every_kernel,
    v_first,
)


def bounded_gate_alone(case):
    fuse_gate(case, lower_bound=-5.0, bias=False)
    del case.inputs["A_log"]


def everything(case):
    fuse_norm(case)
    fuse_beta(case, allow_neg_eigval=True)
    fuse_gate(case)
    v_first(case)


OPTIONS = {
    "scale": lambda case: case.options.update(scale=0.7),
    "l2norm": fuse_norm,
    "beta_sigmoid": fuse_beta,
    "neg_eigval": lambda case: fuse_beta(case, allow_neg_eigval=True),
    "softplus_gate": fuse_gate,
    "softplus_gate_without_bias": lambda case: fuse_gate(case, bias=False),
    "bounded_gate": lambda case: fuse_gate(case, lower_bound=-5.0),
    "bounded_gate_alone": bounded_gate_alone,
    "v_first": v_first,
    "everything": everything,
}


@pytest.mark.parametrize("dtype", ["float32", "bf16"])
@pytest.mark.parametrize("option", OPTIONS)
def test_option(device, rule, option, dtype):
    case = make_case(device, rule, [75, 40], heads=(3, 6), dtype=dtype)
    OPTIONS[option](case)
    check(case)


def test_every_option_with_unequal_head_sizes(device, rule):
    case = make_case(device, rule, [75, 40], heads=(3, 6), sizes=(24, 40), dtype="float32", padding=5)
    everything(case)
    check(case)


def test_gate_parameters_as_checkpoints_keep_them(device, rule):
    case = make_case(device, rule, [80], heads=(6, 6))
    fuse_gate(case)
    case.inputs["A_log"] = case.inputs["A_log"].view(1, 1, 6, 1).bfloat16()
    case.inputs["dt_bias"] = case.inputs["dt_bias"].view(6, -1).half()
    check(case)


@pytest.mark.parametrize("unused", ["grad_output", "grad_final_state"])
def test_one_result_is_unused(device, rule, unused):
    case = make_case(device, rule, [70, 9], dtype="float32")
    setattr(case, unused, None)
    check(case)


def test_inference_gives_what_training_does(device, rule):
    case = make_case(device, rule, [150])

    def compare():
        with torch.inference_mode():
            output, final_state = OPS[rule](**case.inputs, cu_seqlens=torch.tensor([0, 150], device=device))
        assert final_state is None
        torch.testing.assert_close(output, actual(case)["output"], atol=1e-3, rtol=1e-2)

    on_every_kernel(device, compare)


def test_boundaries_in_any_form(device, rule):
    case = make_case(device, rule, [70, 0, 30])
    want = actual(case)
    on_host = torch.tensor(case.boundaries)
    for boundaries in (on_host, on_host.int().to(device), on_host.to(device).repeat_interleave(3)[::3]):
        case.options = {"cu_seqlens": boundaries, "cu_seqlens_cpu": on_host}
        assert_same_bits(actual(case), want)


def test_tuning_hints_change_nothing(rule):
    case = make_case("cpu", rule, [70])
    want = actual(case)
    case.options = {"chunk_size": 32, "safe_gate": True, "disable_recompute": True, "backend": "triton"}
    case.options |= {"chunk_indices": torch.zeros(2, 2), "lower_bound": -5.0}
    assert_same_bits(actual(case), want)


def test_positional_order_is_that_of_flash_linear_attention(rule):
    middle = {
        "gdn": "use_beta_sigmoid_in_kernel allow_neg_eigval",
        "kda": "use_gate_in_kernel use_beta_sigmoid_in_kernel allow_neg_eigval safe_gate lower_bound "
        "disable_recompute return_intermediate_states",
    }[rule]
    parameters = inspect.signature(OPS[rule]).parameters.values()
    assert " ".join(each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD) == (
        f"q k v g beta scale initial_state output_final_state use_qk_l2norm_in_kernel {middle} "
        "state_v_first cu_seqlens cu_seqlens_cpu cp_context"
    )
