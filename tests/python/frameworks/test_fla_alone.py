"""The names of `deltarelay.fla` where FLA is not installed."""

import sys

import pytest
import torch
from torch.nn.functional import silu

import deltarelay
import oracle
from deltarelay.fla import FusedRMSNormGated, ShortConvolution, chunk_kda

BOUNDARIES = [0, 70, 71, 90]


@pytest.fixture(autouse=True)
def without_fla(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla", None)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = ShortConvolution(32, 4), FusedRMSNormGated(16)

    def forward(self, x, cu_seqlens):
        y = self.convolution(x, cu_seqlens=cu_seqlens)[0].view(1, -1, 2, 16)
        options = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
        return self.norm(chunk_kda(y, y, y, y - 4, y[..., 0], **options, cu_seqlens=cu_seqlens)[0], y)


@pytest.fixture
def layer_and_inputs(device):
    torch.manual_seed(0)
    return Layer().to(device), torch.randn(1, 90, 32, device=device), torch.tensor(BOUNDARIES, device=device)


def test_a_layer_equals_the_oracle(layer_and_inputs):
    layer, x, cu_seqlens = layer_and_inputs
    y = silu(oracle.causal_conv(x[0], layer.convolution.weight[:, 0], BOUNDARIES)[0]).view(1, -1, 2, 16)
    g, unit = oracle.log_decay(y - 4, y.new_zeros(2), y.new_zeros(32)), oracle.l2norm(y)
    output, _ = oracle.delta_rule(unit, unit, y, g, y[..., 0].sigmoid(), cu_seqlens=BOUNDARIES)
    want = oracle.gated_rms_norm(output, y, layer.norm.weight, 1e-5)
    assert oracle.relative_error(layer(x, cu_seqlens), want) <= 2e-4


def test_a_layer_compiles_as_one_graph(layer_and_inputs):
    layer, *inputs = layer_and_inputs
    assert torch.equal(torch.compile(layer, backend="eager", fullgraph=True)(*inputs), layer(*inputs))


def test_autocast_changes_no_type(layer_and_inputs, device):
    layer, x, cu_seqlens = layer_and_inputs
    with torch.no_grad():
        want = layer(x, cu_seqlens), layer(x[:, :1], None)
        with torch.autocast(device, torch.bfloat16):
            torch.testing.assert_close((layer(x, cu_seqlens), layer(x[:, :1], None)), want, rtol=0, atol=0)


def test_enable_needs_fla():
    with pytest.raises(ModuleNotFoundError, match="fla"):
        deltarelay.fla.enable()
