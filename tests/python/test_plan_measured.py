"""The predictions for one rank against the times measured on an H100, as docs/performance.md lists them."""

import re
import shlex

import pytest

from deltarelay._cli.bench.attention import SHAPES
from deltarelay._cli.main import main
from plans import KIMI, ROOT, attention, parts, qwen, step

PAGE = (ROOT / "docs/performance.md").read_text()
FOUR_LAYERS = qwen(num_hidden_layers=4)
SETS_A_RATE = 0.005


def attend(*given, **options):
    forecast = attention(*given, **options)
    return forecast.forward_seconds + forecast.backward_seconds


def shape(name):
    own = SHAPES[name]
    return attend(own.lengths, (own.heads, own.key_heads, *own.sizes()), window=own.window)


def briefly(name):
    """Before the GPU lowers its clock."""
    return shape(name) / float(re.search(r"lowers its clock, which adds a factor of ([\d.]*\d)", PAGE)[1])


def mixer(config):
    return parts(config, [32768])["mixers"] / 3


# The prediction in seconds, and how far it may be from the page's measurement.
ROWS = {
    "`million`": (lambda: shape("million"), SETS_A_RATE),
    "`long-128`, briefly": (lambda: briefly("long-128"), SETS_A_RATE),
    "`long-256`, briefly": (lambda: briefly("long-256"), SETS_A_RATE),
    "`windowed`, briefly": (lambda: briefly("windowed"), SETS_A_RATE),
    "`latent`, briefly": (lambda: briefly("latent"), SETS_A_RATE),
    "4 layers, 524,288 tokens": (lambda: step(FOUR_LAYERS, [524288]).seconds, SETS_A_RATE),
    "`packed`, briefly": (lambda: briefly("packed"), 0.1),
    "`short`, briefly": (lambda: briefly("short"), 0.25),
    "`128k`": (lambda: shape("128k"), 0.1),
    "4 layers, 131,072 tokens": (lambda: step(FOUR_LAYERS, [131072]).seconds, 0.1),
    "Qwen3.5-9B's mixer, `recompute=False`": (lambda: mixer(FOUR_LAYERS), 0.1),
    "Kimi Linear's mixer, likewise": (lambda: mixer(KIMI), 0.15),
    "4 layers, 131,072 tokens, without `low_memory`": (
        lambda: step(FOUR_LAYERS, [131072], checkpointing="layers").seconds,
        0.1,
    ),
    "32 layers, 442,368 tokens, LoRA, offloading": (lambda: step(qwen(), [442368], frozen=True).seconds, 0.15),
    "4 layers, 131,072 tokens, without Liger": (lambda: step(FOUR_LAYERS, [131072]).seconds, 0.1),
}


@pytest.mark.parametrize("name", ROWS)
def test_a_prediction_is_near_its_measurement_and_the_page_gives_the_error(name):
    predict, tolerance = ROWS[name]
    (row,) = re.findall(rf"^\| {re.escape(name)} \| (yes|no) \|(.*)\|$", PAGE, re.MULTILINE)
    measured, predicted, error = (
        float(cell.strip(" %").replace(",", "").replace("\N{MINUS SIGN}", "-")) for cell in row[1].split("|")
    )
    milliseconds = 1e3 * predict()
    assert (predicted, error) == (pytest.approx(milliseconds, rel=0.005), round(100 * (milliseconds / measured - 1)))
    assert (row[0] == "yes") == (tolerance == SETS_A_RATE)
    assert milliseconds == pytest.approx(measured, rel=tolerance)


@pytest.mark.parametrize(
    ("page", "mode"), [("reference/cli", "--ranks"), ("reference/cli", "--attention"), ("performance", "--model")]
)
def test_the_manual_shows_what_the_command_prints(page, mode, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = (ROOT / f"docs/{page}.md").read_text()
    ((command, table),) = re.findall(rf"`deltarelay (plan {mode} [^`]*)` gives:\n\n((?:\|.*\n)+)", text)
    assert main(shlex.split(command)) == 0
    assert capsys.readouterr().out.endswith(table)
