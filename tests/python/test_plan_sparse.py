"""`deltarelay plan --sparse`, and the balance of the plans that it reads."""

import re

import pytest

import ranks
from deltarelay import _native, select_keys
from deltarelay._cli.main import main
from plans import ROOT
from ranks import on_contexts
from sparse_cases import attention, for_loss, loss, make_case, selection

LAYOUTS = ["contiguous", "per_document", "zigzag", "zigzag_row"]


def forecast(boundaries, count, layout, sizes=(16, 2, 256, 256, 16, 256, 2048, 4)):
    return {each.name: each for each in _native.sparse_forecast(boundaries, count, layout, sizes, _native.Costs())}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("count", [2, 8, 32])
@pytest.mark.parametrize("boundaries", [[0, 2**20], [0, 700_000, *range(703_000, 2**20, 3000)]], ids=["one", "mixed"])
def test_every_pass_is_balanced(layout, count, boundaries):
    for each in forecast(boundaries, count, layout).values():
        assert sum(each.areas) == sum(each.held_areas)
        assert max(each.areas) <= 1.1 * sum(each.areas) / count


def test_only_the_indexer_needs_lending_in_one_long_document():
    passes = forecast([0, 2**20], 8, "contiguous")
    assert max(passes["selection"].held_areas) > 1.8 * max(passes["selection"].areas)
    assert passes["forward"].areas == passes["forward"].held_areas


@pytest.mark.parametrize(("tokens", "label", "tolerance"), [(2**20, "1,048,576", 0.01), (2**18, "262,144", 0.35)])
def test_one_rank_takes_the_time_that_was_measured(tokens, label, tolerance):
    """The first sets the rates. In the second, more of the keys are found in the cache."""
    (row,) = re.findall(rf"^\| Qwen4 \| {label} \| scattered \|(.*)", (ROOT / "docs/performance.md").read_text(), re.M)
    passes = list(forecast([0, tokens], 1, "contiguous").values())
    predicted = [1e6 * each.kernel_seconds / tokens for each in passes[:3]]
    assert [float(cell) for cell in row.split("|")[:3]] == pytest.approx(predicted, rel=tolerance)


def test_the_keys_of_many_heads_take_the_memory_of_two_shards():
    forward = forecast([0, 2**20], 16, "zigzag", (64, 64, 256, 256, 32, 128, 2048, 16))["forward"]
    assert (forward.rounds, forward.key_bytes) == (8, 2 * 2**16 * 64 * 512 * 2)


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_the_bytes_are_those_that_the_ops_receive(layout, monkeypatch):
    case, received, exchange = for_loss(make_case("cpu", dtype="bf16", weights=None)), [], ranks.LateTransport.exchange

    def counted(transport, sends, receives):
        received.extend(len(tensor) for _, tensor in receives)
        return exchange(transport, sends, receives)

    def bytes_of(op):
        def work(context):
            op(case.map(lambda x: context.shard(x, 0)), cp_context=context)

        received.clear()
        on_contexts(5, case.boundaries, work, layout=layout, watch_calls=False)
        return sum(received)

    monkeypatch.setattr(_native, "thread_communicators", ranks.late_communicators)
    monkeypatch.setattr(ranks.LateTransport, "exchange", counted)
    building = bytes_of(lambda *_, **__: None)
    passes = [each.bytes for each in forecast(case.boundaries, 5, layout, (4, 2, 16, 24, 3, 20, 24, 4)).values()]

    def only_indices(shard, **options):
        selection(
            shard, lambda *given, **named: [select_keys(*given, **named | {"return_stats": False})] * 3, **options
        )

    got = [bytes_of(op) - building for op in (only_indices, attention, loss)]
    assert got == [passes[0], sum(passes[1:3]), sum(passes[3:])]


def test_the_command(capsys):
    options = ["plan", "--sparse", "2048", "4", "--indexer", "16", "256", "--heads", "16", "--key-heads", "2"]
    assert main([*options, "--ranks", "1", "8"]) == 0
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines() if "selection" in line]
    assert [[cell.strip() for cell in row[-4:-2]] for row in rows] == [["1.00", "1.00"], ["1.87", "1.02"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--sparse", "10", "4"], "the budget must be a positive multiple of a group's 4 tokens, got 10"),
        (["--sparse", "8", "4", "--window", "3"], "--window has no effect with --sparse"),
        (["--indexer", "2", "8"], "--indexer must come with --sparse"),
    ],
)
def test_a_bad_option_is_named(options, message, capsys):
    assert main(["plan", *options]) == 2
    assert message in capsys.readouterr().err
