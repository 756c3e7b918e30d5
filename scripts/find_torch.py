"""Prints the folder in which this interpreter finds PyTorch, or nothing. The Makefile adds it to .venv's path."""

from importlib.util import find_spec
from pathlib import Path

spec = find_spec("torch")
if spec is not None and spec.origin is not None:
    print(Path(spec.origin).parents[1])
