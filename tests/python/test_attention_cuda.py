"""What only a GPU can show about attention: long pipelines, races, graphs and wide offsets."""

from dataclasses import replace

import pytest
import torch

from attention_cases import actual, check, make_case
from cases import assert_same_bits, on_every_kernel

pytestmark = pytest.mark.gpu

SIZES = [(64, 64), (128, 128), (192, 128), (256, 256)]


@pytest.mark.parametrize("window", [(None, 0), (300, 20)])
@pytest.mark.parametrize("sizes", SIZES)
def test_many_items_for_each_multiprocessor(sizes, window, much_memory):
    check(make_case("cuda", [1500, 1, 700, 2048, 129, 900], heads=(20, 5), sizes=sizes, padding=50, window=window))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("sizes", SIZES[1:])
def test_a_long_document(sizes, dtype, much_memory):
    check(make_case("cuda", [8192], heads=(2, 1), sizes=sizes, dtype=dtype, causal=True))


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (3100, -7), "bottom_right": False}])
@pytest.mark.parametrize("sizes", [(128, 128), (96, 72), (192, 128), (256, 256), (200, 136)])
def test_long_packed_documents(sizes, options, much_memory):
    """Long enough for sums in any order."""
    check(make_case("cuda", [3333, 3001], [3100, 3500], heads=(6, 2), sizes=sizes, padding=9, **options))


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("heads", [(2, 2), (4, 1), (12, 3)])
@pytest.mark.parametrize("sizes", SIZES[1:])
def test_sums_in_a_fixed_order(sizes, heads, dtype, much_memory):
    """These lengths take one pass in a fixed order, with one, some or all heads of a group in an item."""
    case = make_case("cuda", [2900, 2100, 1300], heads=heads, sizes=sizes, dtype=dtype, padding=70, causal=True)
    check(case)
    assert_same_bits(actual(case), actual(case))


@pytest.mark.parametrize("sizes", SIZES[1:])
def test_queries_in_slices(sizes, much_memory):
    """A document of several slices, and a slice that no document reaches."""
    check(make_case("cuda", [33000, 17000], [4000, 2500], heads=(2, 1), sizes=sizes, padding=9))


@pytest.mark.parametrize("sizes", SIZES)
def test_deterministic_algorithms_give_the_same_bits(sizes):
    case = make_case("cuda", [6000, 1019], heads=(8, 2), sizes=sizes, dtype="fp16", causal=True)

    def repeat():
        first = actual(case)
        for _ in range(20):
            assert_same_bits(actual(case), first)

    on_every_kernel("cuda", repeat)


def test_a_graph_replays_with_new_lengths():
    case = make_case("cuda", [200, 200], causal=True)
    boundaries = case.cu_seqlens()
    fixed = replace(case)
    fixed.cu_seqlens = lambda: boundaries
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        actual(fixed)
    with torch.cuda.graph(graph, stream=stream):  # A capture fails if the host waits.
        captured = actual(fixed)
    for tensor in boundaries.values():
        tensor.copy_(torch.tensor([0, 1, 390]))
    graph.replay()
    assert_same_bits(captured, actual(replace(case, query_boundaries=[0, 1, 390], key_boundaries=[0, 1, 390])))


@pytest.mark.parametrize("boundaries", [[0, 250, 90, 300], [2**40, -5, 7, -(2**40)]])
def test_boundaries_that_decrease_leave_only_padding(boundaries):
    case = make_case("cuda", [0, 0, 0], padding=300)
    check(case, cu_seqlens_q=torch.tensor(boundaries, device="cuda"))


def test_boundaries_are_clamped():
    check(make_case("cuda", [100, 200]), cu_seqlens_q=torch.tensor([-(2**40), 100, 2**40], device="cuda"))


def test_offsets_past_two_to_the_31(much_memory):
    case = make_case("cuda", [100, 200], causal=True)
    storage = torch.empty(300, 2**23, dtype=torch.bfloat16, device="cuda")
    far = {}
    for index, (name, tensor) in enumerate((case.inputs | {"grad_output": case.grad_output}).items()):
        far[name] = storage[:, 1024 * index :][:, : tensor[0].numel()].view(tensor.shape).copy_(tensor)
    grad_output = far.pop("grad_output")
    check(replace(case, inputs=far, grad_output=grad_output))
