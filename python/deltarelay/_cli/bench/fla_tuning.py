"""Steers FLA's autotuning. Call these before importing `fla`, and again before each shape."""

from __future__ import annotations

import gc
import json
import os
from pathlib import Path
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner

_WINNERS = json.loads(Path(__file__).with_name("fla_h100.json").read_text())
_all_candidates = Autotuner.prune_configs


def keep_assembler() -> None:
    """Another peer's `torch.compile` would switch Triton to PyTorch's ptxas, and so past everything compiled before."""
    if hasattr(triton, "knobs"):
        os.environ.setdefault("TRITON_PTXAS_PATH", triton.knobs.nvidia.ptxas.path)


def forget() -> None:
    """FLA's tuning ignores the lengths, so a shape would inherit the winners of another, or of a 512-token call."""
    os.environ["FLA_CACHE_RESULTS"] = "0"
    for tuner in gc.get_objects():
        if issubclass(type(tuner), Autotuner):
            tuner.cache.clear()


def pin(shape_name: str) -> None:
    """Tries only the winners recorded on an H100. A kernel with none (another FLA release) is tuned as usual."""
    forget()
    winners = _WINNERS.get(shape_name, {})

    def candidates(tuner: Any, kwargs: dict[str, object]) -> list[object]:
        configs = _all_candidates(tuner, kwargs)
        return [c for c in configs if str(c) in winners.get(tuner.base_fn.__name__, ())] or configs

    Autotuner.prune_configs = candidates
