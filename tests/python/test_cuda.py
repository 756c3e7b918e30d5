"""What only a GPU can show: streams, graphs, unchecked boundaries and very long inputs."""

import pytest
import torch

from cases import (
    OPS,
    actual,
    as_dense_batch,
    assert_same_bits,
    assert_within_limits,
    expected,
    in_float32,
    make_case,
    on_every_kernel,
)
from deltarelay._cli.workloads import REGIMES, Shape, make_inputs
from ranks import joined, split

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("tokens", [64, 2048], ids=["one range", "several"])
def test_a_graph_replays_with_new_boundaries(rule, tokens):
    """Capture also fails if a call waits for the device, or launches on a stream other than the current one."""
    case = make_case("cuda", rule, [tokens, tokens])
    case.options["cu_seqlens"] = boundaries = torch.tensor([0, tokens, 2 * tokens], device="cuda")

    def capture_and_replay():
        boundaries[1] = tokens
        actual(case)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = actual(case)
        boundaries[1] = 1
        graph.replay()
        assert_same_bits(replayed, actual(case))

    on_every_kernel("cuda", capture_and_replay)


def test_work_goes_to_the_current_stream(rule):
    case = make_case("cuda", rule, [200])
    case.options["cu_seqlens"] = torch.tensor([0, 200], device="cuda")
    want, values = actual(case), case.inputs["v"]
    case.inputs["v"] = torch.zeros_like(values)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # A kernel on another stream would now read the zeros.
        case.inputs["v"].copy_(values)
        got = actual(case)
    torch.cuda.synchronize()
    assert_same_bits(got, want)


def test_bad_boundaries_on_the_device_harm_no_later_call(rule):
    case = make_case("cuda", rule, [60, 40, 30])

    def run():
        for boundaries in ([0, 2**40, 5, 130], [-7, 60, -(2**40), 131], [130, 100, 60, 0], [0, 130, 0, 130]):
            case.options["cu_seqlens"] = torch.tensor(boundaries, device="cuda")
            actual(case)
            torch.cuda.synchronize()
        del case.options["cu_seqlens"]
        return actual(case)

    assert_within_limits(case, on_every_kernel("cuda", run), expected(case))


@pytest.mark.parametrize("allow_fade", [True, False])
@pytest.mark.parametrize("regime", ["typical", "mixed"])
def test_a_long_document_on_few_heads(rule, regime, allow_fade):
    case = make_case("cuda", rule, [16_000, 384], regime, heads=(4, 4))
    case.options["allow_fade"] = allow_fade
    assert_within_limits(case, on_every_kernel("cuda", lambda: actual(case)), in_float32(case))


@pytest.mark.parametrize("sizes", [(128, 128), (64, 64), (96, 192), (72, 40), (256, 32)])
def test_a_chain_of_many_ranges(rule, sizes):
    """One head that never fades is cut into more ranges than a warp has lanes."""
    case, on_cpu = (make_case(device, rule, [9_000, 500], heads=(1, 1), sizes=sizes) for device in ("cuda", "cpu"))
    assert_within_limits(case, on_every_kernel("cuda", lambda: actual(case)), in_float32(on_cpu))


@pytest.mark.parametrize(("rows", "tokens"), [(8, 700), (4, 4_200), (2, 1_000)])
def test_ranges_take_whole_rows_of_a_batch_or_cut_them(rule, rows, tokens):
    case = make_case("cuda", rule, [tokens] * rows, "mixed", heads=(16, 32))
    want, dense = in_float32(case), as_dense_batch(case)
    runs = on_every_kernel("cuda", lambda: {name: x.view_as(want[name]) for name, x in actual(dense).items()})
    assert_within_limits(case, runs, want)


@pytest.mark.parametrize("tokens", [330, 512, 770])
@pytest.mark.parametrize("regime", ["typical", "persistent"])
def test_a_short_backward_is_cut_where_its_forward_is_not(rule, regime, tokens):
    """Hopper cuts KDA's at all of these lengths, and GDN's at the last."""
    case = make_case("cuda", rule, [tokens], regime, heads=(1, 2))
    assert_within_limits(case, on_every_kernel("cuda", lambda: actual(case)), expected(case))


@pytest.mark.parametrize(("ranks", "tokens", "slowed"), [(1, 33_000, 1), (2, 33_000, 1), (2, 58_000, 0.03)])
@pytest.mark.usefixtures("much_memory")
def test_long_ranges_whose_heads_fade_or_not(rule, ranks, tokens, slowed):
    """Hopper summarises these in parts, some of which stop at a moment that varies. Slowed heads need two to fade."""
    case = make_case("cuda", rule, [1, 1, 1], "mixed", heads=(4, 32))
    shape = Shape(rule, (5_000, tokens, 3_000), 4, 32)
    q, k, v, g, beta = make_inputs(shape, "mixed", device="cuda")  # The host would take too long to draw these.
    case.inputs |= {"q": q, "k": k, "v": v, "g": slowed * g, "beta": beta}
    case.boundaries, case.grad_output = shape.cu_seqlens, v.flip(1, 2)
    got = joined(split(case, ranks))
    assert_same_bits(joined(split(case, ranks)), got)
    assert_within_limits(case, {"fastest": got}, in_float32(case))


def case_for_hopper(rule, tokens, regime, dtype, state_scale):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    case = make_case("cuda", rule, [tokens], regime, heads=(4, 4), dtype=dtype)
    case.inputs["initial_state"] *= state_scale
    return case


@pytest.mark.parametrize(
    ("tokens", "regime", "dtype", "state_scale"),
    [
        *((32_768, regime, "bf16", 1) for regime in REGIMES),
        *((1_024, regime, "bf16", 1e3) for regime in REGIMES),
        (32_768, "persistent", "fp16", 1),
        (32_768, "typical", "bf16", 1e3),
        (32_768, "steep", "bf16", 1e3),
    ],
)
def test_hopper_keeps_the_limits_at_length_and_under_a_large_state(rule, tokens, regime, dtype, state_scale):
    case = case_for_hopper(rule, tokens, regime, dtype, state_scale)
    assert_within_limits(case, {"fastest": actual(case)}, in_float32(case))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("channel", [5, 100])
def test_hopper_takes_one_steep_channel_among_lasting_ones(channel, dtype):
    """Two chunks in three have a steep token, in only one of the two tiles of channels."""
    case = case_for_hopper("kda", 8_192, "persistent", dtype, 1)
    case.inputs["g"][:, ::97, :, channel] = -200
    assert_within_limits(case, {"fastest": actual(case)}, in_float32(case))


def test_hopper_misses_two_limits_by_little_under_a_large_state_that_never_fades(rule):
    """The bounds are 1.5 times the errors that performance.md gives. Every other result keeps its limit."""
    case = case_for_hopper(rule, 32_768, "mixed", "bf16", 1e3)
    runs, want = {"fastest": actual(case)}, in_float32(case)
    assert_within_limits(case, runs, want, bounds={"dk": 3e-2, "dbeta": 6e-2})
    with pytest.raises(AssertionError, match="relative errors"):
        assert_within_limits(case, runs, want)
    pytest.xfail("the state is rounded to 16 bits, which costs dk and dbeta their limits")


@pytest.mark.parametrize("regime", ["persistent", "mixed"])
def test_gdn_loses_digits_of_dg_over_a_long_document_that_never_fades(regime):
    """States would hide this. The bounds are 1.5 times the errors that performance.md gives."""
    case = case_for_hopper("gdn", 32_768, regime, "bf16", 1)
    del case.inputs["initial_state"]
    case.grad_final_state = None
    runs, want = on_every_kernel("cuda", lambda: actual(case)), in_float32(case)
    for family, bound in (("fastest", 3.4e-2), ("general", 6e-2)):
        assert_within_limits(case, {family: runs[family]}, want, bounds={"dg": bound})
    with pytest.raises(AssertionError, match="relative errors"):
        assert_within_limits(case, runs, want)
    pytest.xfail("the state's gradient grows with the document, and its rounding costs dg its limit")


@pytest.mark.large
@pytest.mark.parametrize("key_heads", [32, 16])
def test_a_document_that_starts_past_2_to_the_31_elements(key_heads):
    start = 524_288
    case = make_case("cuda", "gdn", [64], "typical", heads=(32, 32), states=False)
    case.inputs["v"] = case.grad_output = case.inputs["k"]  # One tensor of 4 GiB serves all four.
    case.inputs["q"] = case.inputs["k"] = case.inputs["v"][:, :, :key_heads]
    want = expected(case)
    del want["final_state"]
    v, g, beta = (torch.cat([case.inputs[name]] * (start // 64 + 1), 1) for name in ("v", "g", "beta"))
    k = v[:, :, :key_heads]
    boundaries = torch.tensor([0, start, start + 64], device="cuda")

    def last_document():
        torch.cuda.empty_cache()
        leaves = [tensor.detach().requires_grad_() for tensor in (k, k, v, g, beta)]
        output, _ = OPS["gdn"](*leaves, cu_seqlens=boundaries)
        results = (output.detach(), *torch.autograd.grad(output, leaves, v))
        return {name: result[:, start:].clone() for name, result in zip(want, results, strict=True)}

    assert_within_limits(case, on_every_kernel("cuda", last_document), want)


def test_a_tensor_on_the_wrong_device_is_named(rule):
    inputs = make_case("cuda", rule, [5]).inputs
    for name in ("q", "v", "g", "beta", "initial_state"):
        with pytest.raises(ValueError, match=f"{name} must be on cuda:0 like k, got cpu"):
            OPS[rule](**inputs | {name: inputs[name].cpu()})
