"""A call with its incoming gradients, what the oracle makes of it, and what the library does."""

import os
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest import mock

import pytest
import torch

import deltarelay
import oracle
from deltarelay import _native
from deltarelay._cli.error_limits import limit
from deltarelay._cli.workloads import Shape, make_inputs

OPS = {"gdn": deltarelay.chunk_gated_delta_rule, "kda": deltarelay.chunk_kda}
DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
TOKEN_INPUTS = ("q", "k", "v", "g", "beta")


@dataclass
class Case:
    rule: str
    regime: str
    inputs: dict  # The tensors that get a gradient, by keyword.
    boundaries: list | None
    grad_output: torch.Tensor | None
    grad_final_state: torch.Tensor | None
    options: dict = field(default_factory=dict)

    @property
    def device(self):
        return self.inputs["k"].device

    def random(self, *shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(self.device)


def make_case(
    device, rule, lengths, regime="persistent", heads=(1, 2), sizes=(128, 128), dtype="bf16", states=True, padding=0
):
    """Slow decay is the default, since fast decay would hide a state that is lost or leaks."""
    shape = Shape(rule, (*lengths, padding), *heads, *sizes)
    tensors = make_inputs(shape, regime, dtype=DTYPES[dtype])
    inputs = {name: tensor.to(device) for name, tensor in zip(TOKEN_INPUTS, tensors, strict=True)}
    case = Case(rule, regime, inputs, shape.cu_seqlens[:-1], None, None)
    case.grad_output = case.random(*inputs["v"].shape).to(DTYPES[dtype])
    if states:
        initial_state, grad_final_state = case.random(2, len(lengths), heads[1], *sizes)
        inputs["initial_state"], case.grad_final_state = initial_state, 0.1 * grad_final_state
    return case


def as_dense_batch(case):
    """The same call with a row for each document. They are equally long."""
    rows = len(case.boundaries) - 1, case.boundaries[1]
    inputs = case.inputs | {name: case.inputs[name][0].unflatten(0, rows) for name in TOKEN_INPUTS}
    return replace(case, inputs=inputs, boundaries=None, grad_output=case.grad_output[0].unflatten(0, rows))


def fuse_norm(case):
    for name, lengths in zip("qk", case.random(2, *case.inputs["k"].shape[:3], 1), strict=True):
        case.inputs[name] = (case.inputs[name] * (0.5 * lengths + 1).exp()).to(case.inputs[name].dtype)
    case.options["use_qk_l2norm_in_kernel"] = True


def fuse_beta(case, allow_neg_eigval=False):
    case.inputs["beta"] = (case.inputs["beta"].float().logit(1e-3) - 0.5).to(case.inputs["beta"].dtype)
    case.options |= {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": allow_neg_eigval}


def fuse_gate(case, lower_bound=None, bias=True):
    """Gives log decays of about -0.01."""
    g = case.inputs["g"]
    case.inputs["g"] = (case.random(*g.shape) - (3 if bias else 6)).to(g.dtype)
    case.inputs["A_log"] = 0.2 * case.random(g.shape[2])
    if bias:
        case.inputs["dt_bias"] = 0.5 * case.random(g.shape[2:].numel()) - 3
    case.options |= {"use_gate_in_kernel": True, "lower_bound": lower_bound}


def v_first(case):
    case.inputs["initial_state"] = case.inputs["initial_state"].mT.contiguous()
    case.grad_final_state = case.grad_final_state.mT.contiguous()
    case.options["state_v_first"] = True


def on_first_axis(case, length=1.0):
    """q = k = length * e1, beta = 1, no decay, scale 1."""
    for name in ("q", "k", "g"):
        case.inputs[name].zero_()
    case.inputs["q"][..., 0] = case.inputs["k"][..., 0] = length
    case.inputs["beta"].fill_(1)
    case.options["scale"] = 1.0


def with_extreme_gate(case, gate):
    g = case.inputs["g"].fill_(-5 if gate == "minus_5" else 0)
    if gate == "alternating":
        g[..., 1::2] = -100  # Channels for KDA, heads for GDN.
    elif gate == "minus_infinity":
        g.fill_(-0.05)[:, 7::23] = -torch.inf


def _with_gradients(case, leaves, output, final_state, grad_output):
    pairs = [(output, grad_output), (final_state, case.grad_final_state)]
    results, incoming = zip(*[(result, grad) for result, grad in pairs if grad is not None], strict=True)
    gradients = torch.autograd.grad(results, list(leaves.values()), incoming, materialize_grads=True)
    named = {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {"output": output.detach(), "final_state": final_state.detach(), **named}


def expected(case):
    leaves = {name: tensor.detach().double().requires_grad_() for name, tensor in case.inputs.items()}
    tokens = leaves["k"].shape[1]
    used = tokens if case.boundaries is None else case.boundaries[-1]
    q, k, v, g, beta = (leaves[name][:, :used] for name in TOKEN_INPUTS)
    state, option = leaves.get("initial_state"), case.options.get
    if option("use_qk_l2norm_in_kernel"):
        q, k = oracle.l2norm(q), oracle.l2norm(k)
    if option("use_beta_sigmoid_in_kernel"):
        beta = beta.sigmoid() * (2 if option("allow_neg_eigval") else 1)
    if option("use_gate_in_kernel"):
        a_log, dt_bias = leaves.get("A_log", g.new_zeros(g.shape[2])), leaves.get("dt_bias", g.new_zeros(g.shape[2:]))
        g = oracle.log_decay(g, a_log, dt_bias, option("lower_bound"))
    if option("state_v_first") and state is not None:
        state = state.mT
    output, final_state = oracle.delta_rule(
        q, k, v, g, beta, scale=option("scale"), initial_state=state, cu_seqlens=case.boundaries
    )
    output = torch.nn.functional.pad(output, (0, 0, 0, 0, 0, tokens - used))
    return _with_gradients(
        case, leaves, output, final_state.mT if option("state_v_first") else final_state, case.grad_output
    )


def actual(case, context=None):
    """The results of this rank, where there is a context."""
    inputs, options, grad_output = dict(case.inputs), dict(case.options), case.grad_output
    if context is not None:
        inputs |= {name: context.shard(inputs[name]) for name in TOKEN_INPUTS}
        grad_output = None if grad_output is None else context.shard(grad_output)
    elif case.boundaries is not None and "cu_seqlens" not in options:
        options["cu_seqlens"] = torch.tensor(case.boundaries, device=case.device)
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    output, final_state = OPS[case.rule](**leaves, **options, output_final_state=True, cp_context=context)
    assert (output.dtype, final_state.dtype) == (leaves["v"].dtype, torch.float32)
    return _with_gradients(case, leaves, output, final_state, grad_output)


def in_float32(case):
    """Where the oracle is too slow, the float32 kernels, which it checks elsewhere, stand in for it."""
    inputs = {name: tensor.float() for name, tensor in case.inputs.items()}
    options = case.options | {"allow_fade": False}
    return actual(replace(case, inputs=inputs, grad_output=case.grad_output.float(), options=options))


def assert_within_limits(case, runs, want, bounds=None):
    """`runs` maps a label to named results. A failure shows every error of every run, with * on those too large.

    `bounds` replace the limits of the results that a known failure concerns. One that many tests meet, GDN's dg on
    aligned keys in bfloat16 on a GPU, is an expected failure up to 1.5 times the error that performance.md gives.
    """
    lines, failed = [], set()
    for label, got in runs.items():
        assert got.keys() == want.keys()
        cells = []
        for name in want:
            error = oracle.relative_error(got[name], want[name])
            within = error <= (bounds or {}).get(name, limit(name, case.inputs["k"].dtype, case.regime))
            if not within:
                kind = case.inputs["k"].is_cuda, case.rule, case.regime, case.inputs["k"].dtype, name
                failed.add(
                    "known" if kind == (True, "gdn", "aligned", torch.bfloat16, "dg") and error <= 5.7e-2 else "new"
                )
            cells.append(f"{name} {error:.1e}{'' if within else '*'}")
        lines.append(f"{label}: {'  '.join(cells)}")
    if "new" in failed:
        raise AssertionError("\n".join(["relative errors", *lines]))
    if failed:
        pytest.xfail("on aligned keys, GDN's dg cancels further than bfloat16 operands can follow")


@contextmanager
def poisoned_allocations():
    """PyTorch fills new memory with NaN in this mode, which exposes a result or workspace that is left unwritten."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False, warn_only=False)


def on_every_kernel(device, compute):
    """Calls `compute` on each instruction set, or on each CUDA kernel family, and returns the results by name."""
    if torch.device(device).type == "cuda":
        switch, choices = "DELTARELAY_CUDA_KERNELS", ["fastest", "general"]
    else:
        switch, choices = "DELTARELAY_CPU_ISA", _native.system_info().cpu_instruction_sets
    results = {}
    for choice in choices:
        with mock.patch.dict(os.environ, {switch: choice}), poisoned_allocations():
            results[choice] = compute()
    return results


def check(case):
    runs = on_every_kernel(case.device, lambda: actual(case))
    assert_within_limits(case, runs, expected(case))
    return runs


def assert_same_bits(got, want):
    different = [name for name in want if not torch.equal(got[name], want[name])]
    if different:
        raise AssertionError(f"different bits in {different}")
