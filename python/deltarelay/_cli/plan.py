"""`deltarelay plan`: what each way to split would cost on a cluster."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from itertools import accumulate, chain, product
from pathlib import Path

from .. import _native
from .drawing import draw
from .options import ATTENTION_METHODS, lengths, methods, positive, positive_number, table

_HEADER = ("ranks", "method", "rounds", "MiB moved", "MiB held", "forward", "backward", "both")
_ATTENTION_HEADER = (
    "ranks",
    "method",
    "rounds",
    "MiB moved",
    "MiB of keys",
    "mean area",
    "as held",
    "busiest",
    "in step",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, costs = parser.add_argument, _native.Costs()
    add("--ranks", nargs="+", type=positive, default=[8], help="default: 8")
    add("--documents", nargs="+", type=lengths, default=[[2**20]], metavar="TOKENS", help="or COUNTxTOKENS")
    add("--layout", choices=["contiguous", "per_document", "zigzag", "zigzag_row"], default="contiguous")
    add("--ulysses-degree", type=positive, default=1, help="ranks that split the heads (default: 1)")
    add(
        "--heads",
        type=positive,
        default=costs.value_heads,
        help="value heads, or attention's query heads (default: %(default)s)",
    )
    add("--key-dim", type=positive, default=costs.key_dim, help="default: %(default)s")
    add("--value-dim", type=positive, default=costs.value_dim, help="default: %(default)s")
    add("--ranks-per-node", type=positive, default=costs.ranks_per_node, help="default: %(default)s")
    add("--group-size", type=positive, help="of grouped_allgather_p2p; default: the ranks of a node")
    for name, wire in (("inside", costs.inside_node), ("between", costs.between_nodes)):
        add(
            f"--{name}",
            nargs=2,
            type=positive_number,
            default=[round(wire.latency_seconds * 1e6), round(wire.bytes_per_second / 1e9)],
            metavar=("MICROSECONDS", "GB_PER_S"),
            help=f"one rank's latency and bandwidth {name} nodes (default: %(default)s)",
        )
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--svg", type=Path, metavar="FILE", help="draw the schedules of the first count of ranks")
    instead("--attention", action="store_true", help="plan causal softmax attention instead")
    add("--key-heads", type=positive, help="for --attention; default: --heads")
    add("--window", type=positive, metavar="KEYS", help="for --attention: the keys that a query sees; default: all")


def _costs(arguments: argparse.Namespace) -> _native.Costs:
    if max(arguments.key_dim, arguments.value_dim) > 256:
        raise ValueError(f"plan: head sizes must be at most 256, got {arguments.key_dim} and {arguments.value_dim}")
    costs = _native.Costs()
    costs.value_heads, costs.key_dim, costs.value_dim = arguments.heads, arguments.key_dim, arguments.value_dim
    costs.ranks_per_node = arguments.ranks_per_node
    for wire, (latency, bandwidth) in ((costs.inside_node, arguments.inside), (costs.between_nodes, arguments.between)):
        wire.latency_seconds, wire.bytes_per_second = latency * 1e-6, bandwidth * 1e9
    return costs


def _cells(forecast: _native.Forecast) -> list[str]:
    forward, backward = forecast.forward, forecast.backward
    sizes = forward.total_bytes + backward.total_bytes, max(forward.memory_bytes, backward.memory_bytes)
    times = forward.seconds, backward.seconds, forward.seconds + backward.seconds
    rounds = f"{forward.rounds} + {backward.rounds}"
    return [rounds, *(f"{size / 2**20:,.1f}" for size in sizes), *(f"{1e3 * time:.3f}" for time in times)]


def _attention_rows(arguments: argparse.Namespace, boundaries: list[int]) -> Iterator[list[object]]:
    sizes = arguments.heads, arguments.key_heads or arguments.heads, arguments.key_dim, arguments.value_dim
    earlier = arguments.window and arguments.window - 1
    for ranks, method in product(arguments.ranks, ATTENTION_METHODS):
        each = _native.attention_forecast(
            boundaries, ranks, arguments.layout, method, arguments.ulysses_degree, sizes, earlier
        )
        mean = sum(each.areas) / ranks
        yield [
            ranks,
            _label(each),
            each.rounds,
            *(f"{size / 2**20:,.1f}" for size in (each.forward_bytes + each.backward_bytes, each.key_bytes)),
            f"{mean:.3g}",
            *(f"{area / (mean or 1):.2f}" for area in (max(each.held_areas), max(each.areas), each.area_in_step)),
        ]


def _label(forecast: _native.Forecast | _native.AttentionForecast) -> str:
    return forecast.method + (" (auto)" if forecast.is_automatic else "")


def run(arguments: argparse.Namespace) -> int:
    boundaries = [0, *accumulate(chain.from_iterable(arguments.documents))]
    costs, layout, degree = _costs(arguments), arguments.layout, arguments.ulysses_degree
    if arguments.attention:
        text = table([_ATTENTION_HEADER, *_attention_rows(arguments, boundaries)], text_columns=2)
        print(f"The plans of one causal layer. The last three columns are areas over the mean.\n\n{text}")
        return 0
    if arguments.key_heads or arguments.window:
        raise ValueError("plan: --key-heads and --window must come with --attention, got them alone")
    group_size = arguments.group_size or max(1, arguments.ranks_per_node // degree)
    rows: list[list[object]] = []
    for ranks in arguments.ranks:
        forecasts = [
            _native.forecast(boundaries, ranks, layout, name, options.get("allgather_group_size", 1), degree, costs)
            for name, options in methods(layout, group_size).items()
        ]
        if arguments.svg and not rows:
            arguments.svg.write_text(draw(forecasts, ranks // degree))
        for forecast in forecasts:
            rows.append([ranks, _label(forecast), *_cells(forecast)])
    print("A prediction for one layer, not a measurement. Times are critical paths in milliseconds.\n")
    print(table([_HEADER, *rows], text_columns=2))
    return 0
