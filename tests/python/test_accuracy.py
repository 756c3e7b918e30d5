"""Every output and gradient against the oracle."""

import pytest

from cases import DTYPES, as_dense_batch, check, make_case
from deltarelay._cli.workloads import REGIMES


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("regime", REGIMES)
def test_regimes(device, rule, regime, dtype):
    check(make_case(device, rule, [1024], regime, heads=(2, 4), dtype=dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [((96, 192), "bf16"), ((64, 64), "bf16"), ((128, 256), "bf16"), ((128, 64), "bf16"), ((80, 144), "fp16")],
    ids=str,
)
def test_regimes_at_other_sizes(rule, regime, sizes, dtype):
    check(make_case("cuda", rule, [1024], regime, heads=(2, 4), sizes=sizes, dtype=dtype))


@pytest.mark.parametrize("regime", ["typical", "persistent"])
def test_regimes_without_states(device, rule, regime):
    """A random entry state is exact and large, and would make the errors look smaller."""
    check(make_case(device, rule, [1024], regime, heads=(2, 4), states=False))


@pytest.mark.parametrize("dtype", ["float32", "bf16"])
@pytest.mark.parametrize(
    "sizes", [(1, 1), (24, 24), (64, 64), (96, 192), (128, 64), (33, 7), (256, 256), (16, 256)], ids=str
)
def test_head_sizes(device, rule, sizes, dtype):
    check(make_case(device, rule, [70, 91], heads=(2, 2), sizes=sizes, dtype=dtype))


@pytest.mark.parametrize("heads", [(1, 1), (3, 3), (1, 3), (2, 8), (1, 11), (2, 32)], ids=str)
def test_grouped_value_heads(device, rule, heads):
    check(make_case(device, rule, [130], heads=heads))


@pytest.mark.parametrize("states", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bf16"])
def test_packed_documents(device, rule, dtype, states):
    check(make_case(device, rule, [1, 63, 0, 64, 65, 17, 2], dtype=dtype, states=states))


@pytest.mark.parametrize("dtype", ["float32", "fp16"])
def test_dense_batch(device, rule, dtype):
    check(as_dense_batch(make_case(device, rule, [67] * 3, dtype=dtype)))


@pytest.mark.parametrize(("g_dtype", "beta_dtype"), [("bf16", "float32"), ("fp16", "fp16")])
def test_gates_have_types_of_their_own(device, rule, g_dtype, beta_dtype):
    case = make_case(device, rule, [100], "typical")
    case.inputs["g"] = case.inputs["g"].to(DTYPES[g_dtype])
    case.inputs["beta"] = case.inputs["beta"].to(DTYPES[beta_dtype])
    check(case)
