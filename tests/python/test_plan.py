"""`deltarelay plan`, its cost model, and the choice that `auto` makes."""

import json
import random
from itertools import accumulate
from xml.etree import ElementTree

import pytest
import torch

from deltarelay import _native
from deltarelay._cli.main import main
from deltarelay._cli.options import methods
from deltarelay._context import context_over
from ranks import on_threads

STATE_BYTES = 32 * 128 * 128 * 4


def forecast(boundaries, ranks, method, layout="contiguous", costs=None, degree=1):
    return _native.forecast(boundaries, ranks, layout, method, 1, degree, costs or _native.Costs())


@pytest.mark.parametrize(
    ("method", "rounds", "states"), [("p2p", 15, 15), ("allgather", 1, 2 * 16 * 15), ("recursive_doubling", 5, 91)]
)
def test_rounds_and_bytes_of_one_document(method, rounds, states):
    # Doubling sends 14 + 13 + 11 + 7 states, 13 + 11 + 7 transitions, and 15 states in the shift.
    forward = forecast([0, 1600], 16, method).forward
    assert (forward.rounds, forward.total_bytes) == (rounds, states * STATE_BYTES)


def test_a_message_costs_its_wire():
    costs = _native.Costs()
    costs.between_nodes.latency_seconds, costs.between_nodes.bytes_per_second = 1.0, STATE_BYTES / 2
    assert forecast([0, 8], 2, "p2p", costs=costs).backward.seconds < 1e-3
    costs.ranks_per_node = 1
    assert forecast([0, 8], 2, "p2p", costs=costs).backward.seconds == pytest.approx(3.0)


@pytest.mark.parametrize("method", ["p2p", "allgather", "recursive_doubling"])
def test_cuts_on_boundaries_cost_nothing(method):
    forward = forecast([0, 4, 8, 12], 3, method).forward
    assert (forward.rounds, forward.total_bytes, forward.memory_bytes, forward.seconds) == (0, 0, 0, 0)


@pytest.mark.parametrize("layout", ["contiguous", "per_document", "zigzag", "zigzag_row"])
def test_auto_is_near_the_best_of_the_real_plans(layout):
    generator = random.Random(0)
    for ranks in (2, 3, 4, 8, 16, 24, 64):
        for documents in (1, 2, 5, 20):
            boundaries = [0, *accumulate(generator.randint(1, 50_000) for _ in range(documents))]
            names = [name for name in methods(layout, 1) if name != "grouped_allgather_p2p"]
            forecasts = [forecast(boundaries, ranks, name, layout) for name in names]
            times = {each.is_automatic: each.forward.seconds + each.backward.seconds for each in forecasts}
            best = min(each.forward.seconds + each.backward.seconds for each in forecasts)
            assert times[True] <= 1.3 * best, (ranks, documents)


def test_split_heads_trade_tokens_and_pass_smaller_states():
    forward = forecast([0, 1600], 8, "p2p", degree=4).forward
    traded = 1600 * 4 * 32 * 128 * 2 * 3 // 4
    assert (forward.rounds, forward.total_bytes) == (3 + 1, traded + STATE_BYTES)


def attention(lengths, ranks, method, layout="contiguous", degree=1, window=None):
    return _native.attention_forecast([0, *accumulate(lengths)], ranks, layout, method, degree, (8, 2, 64, 64), window)


def packings(tokens):
    """One document, one long among short ones, and lengths with a heavy tail."""
    yield [tokens]
    for long in (700, 4096, tokens // 4, tokens // 2):
        for short in (1, 512):
            yield [short] * 64 + [long] + [short] * ((tokens - long) // short - 64)
    generator = random.Random(tokens)
    for _ in range(8):
        lengths = []
        while sum(lengths) < tokens:
            lengths.append(min(int(100 * generator.paretovariate(0.7)), tokens - sum(lengths)))
        yield lengths


@pytest.mark.parametrize("method", ["allgather", "ring"])
@pytest.mark.parametrize(("ranks", "degree"), [(8, 1), (64, 1), (64, 4)])
def test_lending_evens_out_attention(method, ranks, degree):
    for lengths in packings(4096 * ranks):
        areas = attention(lengths, ranks, method, degree=degree).areas
        assert sum(areas) == degree * sum(length * (length + 1) // 2 for length in lengths)
        assert max(areas) <= 1.1 * sum(areas) / ranks, lengths[:70]


@pytest.mark.parametrize("layout", ["contiguous", "per_document", "zigzag", "zigzag_row"])
def test_a_ring_has_even_rounds_and_constant_memory(layout):
    for ranks in (8, 64):
        ring, gathered = (attention([4096 * ranks], ranks, method, layout) for method in ("ring", "allgather"))
        assert ring.area_in_step <= 1.1 * sum(ring.areas) / ranks
        assert ring.key_bytes == 2 * 4096 * 2 * 128 * 2
        assert gathered.key_bytes >= ranks / 2 * ring.key_bytes
        assert ring.is_automatic == (ranks == 64) != gathered.is_automatic


@pytest.mark.parametrize("method", ["allgather", "ring"])
def test_attention_moves_only_the_keys_that_are_read(method):
    assert attention([4096] * 8, 8, method).backward_bytes == 0
    windowed = attention([8 * 4096], 8, method, window=100)
    assert (windowed.rounds, windowed.forward_bytes) == (1, 7 * 100 * 2 * 128 * 2)


def test_plan_prints_attention_and_refuses_heads_that_do_not_divide(capsys):
    options = "--attention --ranks 8 --documents 32768 --key-heads 8 --ulysses-degree 2"
    assert main(["plan", *options.split()]) == 0
    assert "allgather (auto)" in capsys.readouterr().out
    assert main(["plan", "--ranks", "6", "--ulysses-degree", "3"]) == 2
    assert "ulysses_degree must divide the 32 heads, got 3" in capsys.readouterr().err


def test_a_context_names_the_method_that_auto_chose():
    def method(ranks, boundaries):
        return set(on_threads(ranks, lambda each: context_over(each, torch.tensor(boundaries)).method))

    assert method(2, [0, 100]) == {"p2p"}
    assert method(32, [0, 100]) == {"recursive_doubling"}


def test_plan_prints_a_table_and_draws_the_schedules(tmp_path, capsys):
    path = tmp_path / "plan.svg"
    options = "--ranks 4 32 --documents 1000 2x50 --heads 8 --between 5 100 --svg"
    assert main(["plan", *options.split(), str(path)]) == 0
    printed = capsys.readouterr().out
    assert "prediction" in printed
    assert (printed.count("recursive_doubling"), printed.count("(auto)")) == (2, 2)
    panels = ElementTree.parse(path).findall("{*}g")
    assert [len(panel.findall("{*}line")) for panel in panels[:4]] == [0, 0, 3, 3]


@pytest.mark.parametrize("option", ["--ranks 0", "--documents 3x", "--documents x3", "--inside 1 0", "--inside nan 1"])
def test_plan_refuses_a_bad_option(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *option.split()])
    assert f"argument {option.split()[0]}" in capsys.readouterr().err


def test_bench_times_planning(tmp_path):
    path = tmp_path / "results.json"
    assert main(["bench", "--planning", "--device", "cpu", "--repeats", "1", "--json", str(path)]) == 0
    rows = json.loads(path.read_text())["rows"]
    assert [row["documents"] for row in rows if row["planning_ms"] > 0] == [1] * 5 + [10_000] * 5
