"""Bad input raises ValueError or TypeError, naming the op, the argument, what came and what was expected."""

import re

import pytest
import torch

import deltarelay
from cases import OPS, make_case

GATE = {"use_gate_in_kernel": True, "A_log": torch.zeros(4)}


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


BAD_VALUES = [
    ({"k": ones(10, 2, 8)}, "k must have shape [B, T, H, K], got [10, 2, 8]"),
    ({"q": ones(1, 10, 2, 4)}, "q must have shape [1, 10, 2, 8] like k, got [1, 10, 2, 4]"),
    ({"v": ones(1, 9, 4, 6)}, "v must have shape [B, T, HV, V] = [1, 10, 4, 6], got [1, 9, 4, 6]"),
    ({"v": ones(1, 10, 3, 6)}, "v must have a multiple of the 2 heads of k, got 3"),
    ({"v": ones(1, 10, 4, 257)}, "v must have a head size from 1 to 256, got 257"),
    ({"k": ones(1, 10, 2, 0)}, "k must have a head size from 1 to 256, got 0"),
    ({"k": ones(1, 10, 0, 8)}, "k must have from 1 to 65536 heads, got 0"),
    ({"g": ones(1, 10, 4, 1)}, "g must have shape [B, T, HV"),
    ({"beta": ones(1, 10, 2)}, "beta must have shape [B, T, HV] = [1, 10, 4], got [1, 10, 2]"),
    ({"beta": ones(1, 10, 4).to("meta")}, "beta must be a dense tensor on cpu or cuda, got torch.strided on meta"),
    ({"beta": ones(1, 10, 4).to_sparse()}, "beta must be a dense tensor on cpu or cuda, got torch.sparse_coo"),
    ({"beta": ones(*[1] * 7)}, "beta must have at most 6 dimensions, got 7"),
    ({"initial_state": ones(2, 4, 8, 6)}, "initial_state must have shape [N, HV, K, V] = [1, 4, 8, 6], got [2,"),
    ({"state_v_first": True}, "initial_state must have shape [N, HV, V, K] = [1, 4, 6, 8], got [1, 4, 8, 6]"),
    ({"cu_seqlens": torch.tensor([0, 11])}, "cu_seqlens must end within the 10 tokens of k, got 11"),
    ({"cu_seqlens": torch.tensor([1, 10])}, "cu_seqlens must start at 0, got 1"),
    ({"cu_seqlens": torch.tensor([0, 7, 3, 10])}, "cu_seqlens must never decrease, got 3 after 7 at index 2"),
    ({"cu_seqlens": torch.tensor([[0, 10]])}, "cu_seqlens must have shape [N + 1], got [1, 2]"),
    ({"cu_seqlens": ones(0, dtype=torch.int64)}, "cu_seqlens must have shape [N + 1], got [0]"),
    ({"cu_seqlens_cpu": torch.tensor([0, 10])}, "cu_seqlens_cpu must come with cu_seqlens"),
    (
        {"cu_seqlens": torch.tensor([0, 10]), "cu_seqlens_cpu": torch.tensor([0, 12])},
        "cu_seqlens_cpu must end within the 10 tokens of k, got 12",
    ),
    ({"g": ones(1, 10, 4, dtype=torch.complex64).conj().imag}, "g must have been through resolve_neg()"),
    ({"scale": float("nan")}, "scale must be finite, got nan"),
    ({"allow_neg_eigval": True}, "allow_neg_eigval must come with use_beta_sigmoid_in_kernel"),
    ({"use_gate_in_kernel": True}, "A_log must be a tensor with use_gate_in_kernel"),
    ({"A_log": ones(4)}, "A_log must come with use_gate_in_kernel"),
    (GATE | {"A_log": ones(2, 2)}, "A_log must have shape [HV] = [4], got [2, 2]"),
    (GATE | {"dt_bias": ones(5)}, "dt_bias must have shape [HV"),
    (GATE | {"lower_bound": 5}, "lower_bound must be finite and at most 0, got 5"),
    ({"beta": 3 * ones(1, 10, 4), "check_values": True}, "beta must lie in [0, 2], got values from 3 to 3"),
]

BAD_TYPES = [
    ({"k": ones(1, 10, 2, 8).double()}, "k must be float32, bfloat16 or float16, got float64"),
    ({"q": ones(1, 10, 2, 8).half()}, "q must be float32 like k, got float16"),
    ({"v": ones(1, 10, 4, 6).bfloat16()}, "v must be float32 like k, got bfloat16"),
    ({"beta": ones(1, 10, 4).long()}, "beta must be float32, bfloat16 or float16, got int64"),
    (
        {"beta": ones(1, 10, 4).cfloat()},
        "beta must have a float, int32, int64, uint8 or bool type, got torch.complex64",
    ),
    ({"g": None}, "g must be a tensor, got none"),
    ({"k": None}, "k must be a tensor, got none"),
    ({"initial_state": ones(1, 4, 8, 6).double()}, "initial_state must be float32, got float64"),
    ({"cu_seqlens": [0, 10]}, "cu_seqlens must be a tensor, got list"),
    ({"cu_seqlens": torch.tensor([0.0, 10.0])}, "cu_seqlens must be int32 or int64, got float32"),
    ({"scale": "1"}, "scale must be a number or None, got str"),
    ({"scale": torch.tensor(0.5, requires_grad=True)}, "scale must be a constant, since it gets no gradient"),
    ({"lower_bound": torch.tensor(-5.0, requires_grad=True)}, "lower_bound must be a constant"),
    ({"state_v_first": "no"}, "state_v_first must be a bool, got str"),
    ({"cp_context": 1}, "cp_context must come from deltarelay.build_cp_context, got int"),
]


def good_inputs(rule):
    return make_case("cpu", rule, [10], heads=(2, 4), sizes=(8, 6), dtype="float32").inputs


@pytest.mark.parametrize(
    ("error", "change", "message"),
    [pytest.param(ValueError, *row, id=row[1][:40]) for row in BAD_VALUES]
    + [pytest.param(TypeError, *row, id=row[1][:40]) for row in BAD_TYPES],
)
def test_bad_argument(rule, error, change, message):
    inputs = good_inputs(rule)
    for training in (False, True):
        inputs["q"].requires_grad_(training)
        with pytest.raises(error, match=re.escape(f"{OPS[rule].__name__}: {message}")):
            OPS[rule](**inputs | change)


def test_boundaries_need_a_batch_of_one(rule):
    inputs = {name: torch.cat([tensor] * 2) for name, tensor in good_inputs(rule).items()}
    with pytest.raises(ValueError, match="k must have a batch size of 1 with cu_seqlens, got 2"):
        OPS[rule](**inputs, cu_seqlens=torch.tensor([0, 5, 10]))


def test_unknown_keyword(rule):
    with pytest.raises(TypeError, match="head_first"):
        OPS[rule](**good_inputs(rule), head_first=True)


def test_intermediate_states_are_refused():
    with pytest.raises(ValueError, match="return_intermediate_states must be False"):
        deltarelay.chunk_kda(**good_inputs("kda"), return_intermediate_states=True)


def test_summaries_name_themselves(rule):
    q, k, v, g, beta, _ = good_inputs(rule).values()
    with pytest.raises(ValueError, match="state_summary: beta must have shape"):
        deltarelay.state_summary(k, v, g, beta[0])
    with pytest.raises(TypeError, match="state_gradient_summary: grad_output must be float32 like k, got float16"):
        deltarelay.state_gradient_summary(q, k, g, beta, v.half())


def test_unknown_kernel_switch(device, monkeypatch):
    switch = "DELTARELAY_CPU_ISA" if device == "cpu" else "DELTARELAY_CUDA_KERNELS"
    monkeypatch.setenv(switch, "sse9")
    with pytest.raises(ValueError, match=f"{switch} must be .*, got 'sse9'"):
        deltarelay.chunk_kda(**make_case(device, "kda", [1]).inputs)
