"""Prints the folder in which this interpreter finds PyTorch, or nothing. The Makefile adds it to .venv's path."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path


def torch_folder() -> Path | None:
    spec = find_spec("torch")
    return None if spec is None or spec.origin is None else Path(spec.origin).parents[1]


if __name__ == "__main__":
    print(torch_folder() or "")
