"""Reads the command line and runs a subcommand."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import torch

from .. import _native
from . import plan, verify
from .bench import command as bench


def _info(_: argparse.Namespace) -> int:
    system = _native.system_info()
    print(f"deltarelay {_native.version}, PyTorch {torch.__version__}")
    print(f"back ends: {'cpu, cuda' if system.has_cuda else 'cpu (built without CUDA)'}")
    supported = ", ".join(system.cpu_instruction_sets)
    print(f"cpu: {system.cpu_instruction_set} (supported: {supported}), {torch.get_num_threads()} threads")
    for index, gpu in enumerate(system.cuda_devices):
        size = f"{gpu.multiprocessors} SMs, {gpu.memory_bytes / 2**30:.0f} GiB"
        print(f"cuda:{index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {size}")
    if system.cuda_error:
        print(f"cuda: {system.cuda_error}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="deltarelay", allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help="show the back ends, the instruction set and the devices").set_defaults(run=_info)
    for name, command, summary in (
        ("bench", bench, "time the ops beside the installed peers and the floor"),
        ("plan", plan, "predict what state passing, attention or a model's step costs on a cluster"),
        ("verify", verify, "under torchrun: compare every way to split with one rank"),
    ):
        command_parser = commands.add_parser(name, help=summary, allow_abbrev=False)
        command.add_arguments(command_parser)
        command_parser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (ValueError, OSError) as error:
        print(f"deltarelay: {error}", file=sys.stderr)
        return 2
