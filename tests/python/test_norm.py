"""`gated_rms_norm` against the oracle."""

import re
from functools import partial

import pytest
import torch

import oracle
from cases import assert_same_bits
from deltarelay import gated_rms_norm
from row_cases import DTYPES, LAYOUTS, check, far_apart, normal, on_threads, replayed, results


def make(device, shape, dtype=torch.bfloat16, weight_dtype=torch.float32):
    x, gate, grad_output = normal(device, dtype, shape, shape, shape)
    return {"x": x, "gate": 3 * gate, "weight": normal(device, weight_dtype, shape[-1:])[0] + 1}, grad_output


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [3, 8, 37, 64, 128, 192, 256, 1000, 4096, 8192, 8200])
def test_sizes_and_types(device, dtype, size):
    check(gated_rms_norm, *make(device, (3, 23, size), dtype))
    check(gated_rms_norm, *make(device, (5, size), dtype, dtype), activation="sigmoid", eps=0.5)


@pytest.mark.parametrize("weight_dtype", DTYPES, ids=str)
def test_one_row_of_one_column(device, weight_dtype):
    check(gated_rms_norm, *make(device, (1,), torch.float32, weight_dtype), activation="swish", eps=1)


@pytest.mark.parametrize("size", [128, 37])
def test_many_rows_give_the_same_bits_again(device, size):
    """On a GPU, each block then takes several steps."""
    arguments = gated_rms_norm, *make(device, (150_003 if device == "cuda" else 2003, size))
    first = check(*arguments)
    for threads in (1, 3):
        assert_same_bits(on_threads(threads, partial(results, *arguments)), first)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["x", "gate", "grad_output"])
def test_strides(device, layout, name):
    inputs, grad_output = make(device, (2, 3, 2, 5, 3, 64))
    inputs["weight"] = inputs["weight"].repeat_interleave(2)[::2]
    given = {key: LAYOUTS[layout](x) if key == name else x for key, x in inputs.items()}
    got = check(gated_rms_norm, given, LAYOUTS[layout](grad_output) if name == "grad_output" else grad_output)
    if device == "cpu":
        assert_same_bits(got, results(gated_rms_norm, inputs, grad_output))


def test_broadcast_tensors(device):
    inputs, grad_output = make(device, (4, 9, 128))
    inputs["gate"] = inputs["gate"][:1].expand(4, -1, -1)
    check(gated_rms_norm, inputs, grad_output)
    check(gated_rms_norm, inputs, grad_output.new_ones(()).expand_as(grad_output))


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.usefixtures("much_memory")
def test_strides_that_reach_past_2_to_the_31(device, dim):
    inputs, grad_output = make(device, (3, 5, 16))
    inputs["x"], inputs["gate"], grad_output = far_apart([inputs["x"], inputs["gate"], grad_output], dim)
    check(gated_rms_norm, inputs, grad_output)


def test_no_rows(device):
    got = check(gated_rms_norm, *make(device, (2, 0, 128)))
    assert got["dweight"].tolist() == [0] * 128


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_extreme_values(device, activation):
    inputs, grad_output = make(device, (7, 128), torch.float16)
    inputs["x"][0], inputs["x"][1], inputs["gate"][2, :2] = 0, 6e4, torch.tensor([-1000, 1000])
    check(gated_rms_norm, inputs, grad_output / 1000, activation=activation)
    check(gated_rms_norm, *make(device, (7, 128)), activation=activation, eps=0)


def test_the_output_is_rounded_once(device):
    inputs, _ = make(device, (64, 128))
    assert (gated_rms_norm(**inputs) != oracle.gated_rms_norm(**inputs).bfloat16()).float().mean() < 0.002


def test_a_nan_stays_in_its_row(device):
    inputs, grad_output = make(device, (9, 128))
    inputs["x"][4, 7] = torch.nan
    got = results(gated_rms_norm, inputs, grad_output)
    for name in ("output", "dx", "dgate"):
        assert got[name].isnan().sum(1).tolist() == [0] * 4 + [128] + [0] * 4


@pytest.mark.parametrize("compiled", [False, True])
def test_a_frozen_weight(device, compiled):
    inputs, grad_output = make(device, (9, 128))
    want = results(gated_rms_norm, inputs, grad_output)
    op = torch.compile(gated_rms_norm, fullgraph=True, backend="aot_eager") if compiled else gated_rms_norm
    got = results(partial(op, weight=inputs.pop("weight")), inputs, grad_output)
    assert_same_bits(want, got)


def test_compiles_as_one_graph(device):
    torch.compiler.reset()
    compiled = torch.compile(gated_rms_norm, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 12):
        arguments, options = make(device, (tokens, 2, 64)), {"eps": 0.25, "activation": "sigmoid"}
        assert_same_bits(results(compiled, *arguments, **options), results(gated_rms_norm, *arguments, **options))


def test_autocast(device):
    inputs, _ = make(device, (5, 64), torch.float32)
    with torch.autocast(device, torch.bfloat16):
        got = gated_rms_norm(**inputs)
    assert got.dtype == torch.bfloat16
    assert torch.equal(got, gated_rms_norm(inputs["x"].bfloat16(), inputs["gate"].bfloat16(), inputs["weight"]))


@pytest.mark.gpu
def test_in_a_cuda_graph():
    inputs, grad_output = make("cuda", (70, 128))
    compute = partial(results, gated_rms_norm, inputs, grad_output)
    assert_same_bits(replayed(compute, inputs["x"]), compute())


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("x", lambda x: None, TypeError, "a tensor, got none"),
        ("x", lambda x: x.double(), TypeError, "float32, bfloat16 or float16, got float64"),
        ("x", lambda x: x[0, 0], ValueError, "[..., D] with a last size of at least 1, got []"),
        ("x", lambda x: x[:, :0], ValueError, "got [5, 0]"),
        ("gate", lambda x: x[:1], ValueError, "shape [5, 8] like x, got [1, 8]"),
        ("gate", lambda x: x.float(), TypeError, "bfloat16 like x, got float32"),
        ("weight", lambda x: None, TypeError, "a tensor, got none"),
        ("weight", lambda x: x[1:], ValueError, "[D] = [8], got [7]"),
        ("weight", lambda x: x.int(), TypeError, "got int32"),
        ("eps", lambda x: -1, ValueError, "at least 0, got -1"),
        ("eps", lambda x: torch.nan, ValueError, "got nan"),
        ("eps", lambda x: None, TypeError, "a number, got NoneType"),
        ("activation", lambda x: "relu", ValueError, "got 'relu'"),
    ],
)
def test_errors(device, name, spoil, error, message):
    inputs, _ = make(device, (5, 8))
    with pytest.raises(error, match=f"^gated_rms_norm: {name} must .*{re.escape(message)}$"):
        gated_rms_norm(**inputs | {name: spoil(inputs.get(name))})


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gate", "weight"])
def test_a_tensor_on_another_device(name):
    inputs, _ = make("cuda", (5, 8))
    with pytest.raises(ValueError, match=f"gated_rms_norm: {name} must be on cuda:0 like x, got cpu"):
        gated_rms_norm(**inputs | {name: inputs[name].cpu()})
