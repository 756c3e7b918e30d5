"""A convolution with its incoming gradients, what the oracle makes of it, and what the library does."""

from dataclasses import dataclass
from itertools import accumulate

import torch

import deltarelay
import oracle
from cases import DTYPES
from deltarelay._cli.error_limits import limit


@dataclass
class ConvolutionCase:
    inputs: dict  # The tensors that get a gradient, by keyword.
    boundaries: list  # Of each row of the batch.
    activation: str | None
    grad_output: torch.Tensor
    grad_final_state: torch.Tensor


def make_case(device, lengths, channels=40, width=4, dtype="float32", options=True, padding=0, batch=1):
    """With `options`: SiLU, a bias, a residual and an initial state."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape, dtype=DTYPES[dtype]):
        return torch.randn(shape, generator=generator).to(device, dtype)

    tokens, states = (batch, sum(lengths) + padding, channels), (batch * len(lengths), channels, width)
    inputs = {"x": random(*tokens), "weight": random(channels, width)}
    if options:
        inputs["bias"], inputs["residual"] = random(channels, dtype=torch.float32), random(*tokens)
        inputs["initial_state"] = random(*states, dtype=torch.float32)
    incoming = random(*tokens), random(*states, dtype=torch.float32)
    return ConvolutionCase(inputs, [0, *accumulate(lengths)], "silu" if options else None, *incoming)


def _with_gradients(leaves, results, incoming):
    gradients = torch.autograd.grad(results, list(leaves.values()), incoming, materialize_grads=True)
    named = {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {"output": results[0].detach(), "final_state": results[1].detach(), **named}


def expected(case):
    leaves = {name: tensor.detach().double().requires_grad_() for name, tensor in case.inputs.items()}
    x, used = leaves["x"], case.boundaries[-1]
    boundaries = [0, *(row * used + end for row in range(len(x)) for end in case.boundaries[1:])]
    y, final_state = oracle.causal_conv(
        x[:, :used].flatten(0, 1), leaves["weight"], boundaries, leaves.get("initial_state")
    )
    y = y.view(len(x), used, x.shape[2]) + leaves.get("bias", 0)
    y = torch.nn.functional.silu(y) if case.activation else y
    y = y + leaves["residual"][:, :used] if "residual" in leaves else y
    output = torch.nn.functional.pad(y, (0, 0, 0, x.shape[1] - used))
    return _with_gradients(leaves, (output, final_state), (case.grad_output.double(), case.grad_final_state.double()))


def actual(case, context=None, op=deltarelay.causal_conv1d, **options):
    """The results of this rank, where there is a context."""
    inputs, grad_output = dict(case.inputs), case.grad_output
    if context is not None:
        inputs |= {name: context.shard(inputs[name]) for name in ("x", "residual") if name in inputs}
        grad_output = context.shard(grad_output)
    elif len(grad_output) == 1 and "cu_seqlens" not in options:
        options["cu_seqlens"] = torch.tensor(case.boundaries, device=grad_output.device)
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    results = op(**leaves, **options, output_final_state=True, activation=case.activation, cp_context=context)
    assert (results[0].dtype, results[1].dtype) == (grad_output.dtype, torch.float32)
    return _with_gradients(leaves, results, (grad_output, case.grad_final_state))


def assert_right(case, runs):
    want = expected(case)
    for label, got in runs.items():
        assert got.keys() == want.keys()
        errors = {name: oracle.relative_error(got[name], want[name]) for name in want}
        within = [error <= limit(name, case.grad_output.dtype, "typical") for name, error in errors.items()]
        assert all(within), f"{label}: {errors}"
