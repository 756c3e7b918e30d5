"""`deltarelay plan`: what each way to split would cost on a cluster."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from itertools import accumulate, chain, product
from pathlib import Path

from .. import _native
from .configuration import read_settings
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
    "forward",
    "backward",
    "both",
    "waiting",
)
_SPARSE_HEADER = (
    "ranks",
    "pass",
    "rounds",
    "MiB moved",
    "MiB of keys",
    "mean area",
    "as held",
    "busiest",
    "kernels",
    "transfers",
)
_INDEXER = 16, 256
_FROM_THE_MODEL = ("heads", "key_dim", "value_dim", "key_heads", "window", "latent", "group_size")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, costs = parser.add_argument, _native.Costs()
    add("--ranks", nargs="+", type=positive, default=[8], help="default: 8")
    add("--documents", nargs="+", type=lengths, default=[[2**20]], metavar="TOKENS", help="or COUNTxTOKENS")
    add("--layout", choices=["contiguous", "per_document", "zigzag", "zigzag_row"], default="contiguous")
    add("--ulysses-degree", type=positive, default=1, help="ranks that split the heads (default: 1)")
    add("--heads", type=positive, help=f"value heads, or attention's query heads (default: {costs.value_heads})")
    add("--key-dim", type=positive, help=f"default: {costs.key_dim}")
    add("--value-dim", type=positive, help=f"default: {costs.value_dim}")
    add("--ranks-per-node", type=positive, default=costs.ranks_per_node, help="default: %(default)s")
    add("--group-size", type=positive, help="of grouped_allgather_p2p; default: the ranks of a node")
    for name, wire in (("inside", costs.inside_node), ("between", costs.between_nodes)):
        add(
            f"--{name}",
            nargs=2,
            type=positive_number,
            default=[round(wire.latency_seconds * 1e6), round(wire.bytes_per_second / 1e9)],
            metavar=("MICROSECONDS", "GB_PER_S"),
            help=f"one rank's latency and bandwidth {name} nodes (assumed: %(default)s)",
        )
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--svg", type=Path, metavar="FILE", help="draw the schedules of the first count of ranks")
    instead("--attention", action="store_true", help="plan causal softmax attention instead")
    instead("--model", type=Path, metavar="CONFIG", help="predict a training step instead: a config.json or its folder")
    instead("--sparse", nargs=2, type=positive, metavar=("BUDGET", "GROUP"), help="plan sparse attention instead")
    add("--indexer", nargs=2, type=positive, metavar=("HEADS", "SIZE"), help=f"for --sparse; default: {_INDEXER}")
    add("--key-heads", type=positive, help="for --attention and --sparse; default: --heads")
    add("--window", type=positive, metavar="KEYS", help="for --attention: the keys that a query sees; default: all")
    add(
        "--latent",
        nargs=2,
        type=positive,
        metavar=("RANK", "SHARED"),
        help="for --attention: keys travel as kv_lora_rank + qk_rope_head_dim values",
    )
    add("--checkpointing", choices=["low_memory", "layers", "none"], help="for --model; default: low_memory")
    add("--frozen", action="store_true", help="for --model: the weights get no gradients, as under LoRA")


def _refuse_unread_options(arguments: argparse.Namespace) -> None:
    if arguments.indexer and not arguments.sparse:
        raise ValueError("plan: --indexer must come with --sparse, got it alone")
    if arguments.model:
        if unread := [name for name in _FROM_THE_MODEL if getattr(arguments, name)]:
            raise ValueError(f"plan: --{unread[0].replace('_', '-')} has no effect with --model")
    elif arguments.checkpointing or arguments.frozen:
        raise ValueError("plan: --checkpointing and --frozen must come with --model, got them alone")
    elif arguments.sparse:
        if unread := [name for name in ("window", "latent", "group_size") if getattr(arguments, name)]:
            raise ValueError(f"plan: --{unread[0].replace('_', '-')} has no effect with --sparse")
    elif not arguments.attention and (arguments.key_heads or arguments.window or arguments.latent):
        raise ValueError("plan: --latent, --key-heads and --window must come with --attention, got them alone")


def _costs(arguments: argparse.Namespace) -> _native.Costs:
    costs = _native.Costs()
    costs.value_heads = arguments.heads or costs.value_heads
    costs.key_dim, costs.value_dim = arguments.key_dim or costs.key_dim, arguments.value_dim or costs.value_dim
    if max(costs.key_dim, costs.value_dim) > 256:
        raise ValueError(f"plan: head sizes must be at most 256, got {costs.key_dim} and {costs.value_dim}")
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


def _attention_sizes(arguments: argparse.Namespace, costs: _native.Costs) -> tuple[int, ...]:
    return costs.value_heads, arguments.key_heads or costs.value_heads, costs.key_dim, costs.value_dim


def _attention_rows(
    arguments: argparse.Namespace, boundaries: list[int], costs: _native.Costs
) -> Iterator[list[object]]:
    sizes, earlier = _attention_sizes(arguments, costs), arguments.window and arguments.window - 1
    for ranks, method in product(arguments.ranks, ATTENTION_METHODS):
        each = _native.attention_forecast(
            boundaries,
            ranks,
            arguments.layout,
            method,
            arguments.ulysses_degree,
            sizes,
            earlier,
            costs,
            arguments.latent,
        )
        mean, passes = sum(each.areas) / ranks, (each.forward_seconds, each.backward_seconds)
        yield [
            ranks,
            _label(each),
            each.rounds,
            *(f"{size / 2**20:,.1f}" for size in (each.forward_bytes + each.backward_bytes, each.key_bytes)),
            f"{mean:.3g}",
            *(f"{area / (mean or 1):.2f}" for area in (max(each.held_areas), max(each.areas), each.area_in_step)),
            *(f"{1e3 * time:,.2f}" for time in (*passes, sum(passes), each.waiting_seconds)),
        ]


def _sparse_rows(arguments: argparse.Namespace, boundaries: list[int], costs: _native.Costs) -> Iterator[list[object]]:
    sizes = *_attention_sizes(arguments, costs), *(arguments.indexer or _INDEXER), *arguments.sparse
    for ranks in arguments.ranks:
        for each in _native.sparse_forecast(boundaries, ranks, arguments.layout, sizes, costs):
            mean = sum(each.areas) / ranks
            memory = [f"{size / 2**20:,.1f}" for size in (each.bytes, each.key_bytes)]
            balance = [f"{max(areas) / (mean or 1):.2f}" for areas in (each.held_areas, each.areas)]
            yield [
                ranks,
                each.name,
                each.rounds,
                *memory,
                f"{mean:.3g}",
                *balance,
                f"{1e3 * each.kernel_seconds:,.2f}",
                f"{1e3 * each.transfer_seconds:,.2f}",
            ]


def _step_text(arguments: argparse.Namespace, boundaries: list[int], costs: _native.Costs) -> str:
    settings, checkpointing = read_settings(arguments.model), arguments.checkpointing or "low_memory"
    layout, degree = arguments.layout, arguments.ulysses_degree
    steps = [
        _native.step_forecast(boundaries, ranks, layout, degree, settings, checkpointing, arguments.frozen, costs)
        for ranks in arguments.ranks
    ]
    rows = [["ranks", *map(str, arguments.ranks)]]
    for parts in zip(*(step.parts for step in steps), strict=True):
        if any(part.seconds for part in parts):
            rows.append([parts[0].name, *(f"{1e3 * part.seconds:,.0f}" for part in parts)])
    rows += [
        ["step", *(f"{1e3 * step.seconds:,.0f}" for step in steps)],
        ["tokens a second", *(f"{boundaries[-1] / step.seconds:,.0f}" for step in steps)],
        ["slowest", *(f"{step.slowest.name}, {step.slowest.seconds / step.seconds:.0%}" for step in steps)],
    ]
    subject = (
        f"a forward and a backward of {steps[0].parameters / 1e9:.2f} billion parameters on {boundaries[-1]:,} tokens"
    )
    return f"{_preamble(arguments, subject)}\n\n{table(rows, text_columns=1)}"


def _preamble(arguments: argparse.Namespace, subject: str) -> str:
    inside, between = (f"{wire[0]:g} us and {wire[1]:g} GB/s" for wire in (arguments.inside, arguments.between))
    return (
        f"A prediction, not a measurement, for {subject}.\nTimes are milliseconds, from rates measured on one H100.\n"
        f"The links are assumed: {inside} inside nodes of {arguments.ranks_per_node}, and {between} between them."
    )


def _label(forecast: _native.Forecast | _native.AttentionForecast) -> str:
    return forecast.method + (" (auto)" if forecast.is_automatic else "")


def run(arguments: argparse.Namespace) -> int:
    _refuse_unread_options(arguments)
    boundaries = [0, *accumulate(chain.from_iterable(arguments.documents))]
    costs, layout, degree = _costs(arguments), arguments.layout, arguments.ulysses_degree
    if arguments.model:
        print(_step_text(arguments, boundaries, costs))
        return 0
    if arguments.sparse:
        text = table([_SPARSE_HEADER, *_sparse_rows(arguments, boundaries, costs)], text_columns=2)
        print(_preamble(arguments, "one layer of sparse attention"))
        print(f'"As held" and "busiest" are areas over the mean.\n\n{text}')
        return 0
    if arguments.attention:
        text = table([_ATTENTION_HEADER, *_attention_rows(arguments, boundaries, costs)], text_columns=2)
        print(_preamble(arguments, "one causal layer"))
        print(f'"As held", "busiest" and "in step" are areas over the mean.\n\n{text}')
        return 0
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
