"""The largest relative errors that the project allows, in the Frobenius norm, at 1,024 tokens.

`verify` and the Python tests read these. test_error_limits.py holds the manual and the C++ tests to them.
"""

from __future__ import annotations

from typing import NamedTuple

import torch


class Limits(NamedTuple):
    result: float
    gradient: float
    gate_gradient: float


FLOAT32 = 2e-5
# By regime. The other ops take those of "typical".
SIXTEEN_BIT = {
    "typical": Limits(5e-3, 8e-3, 8e-3),
    "steep": Limits(5e-3, 8e-3, 8e-3),
    "persistent": Limits(7e-3, 1e-2, 2e-2),
    "mixed": Limits(7e-3, 1e-2, 2e-2),
    "aligned": Limits(1e-2, 2e-2, 2e-2),
    "repeated": Limits(3e-2, 7e-2, 7e-2),
}


def limit(name: str, dtype: torch.dtype, regime: str) -> float:
    """For inputs of `dtype`. A gradient's name is "d" and then its input's."""
    if dtype == torch.float32:
        return FLOAT32
    limits = SIXTEEN_BIT[regime]
    if name in ("dg", "dA_log", "ddt_bias"):
        return limits.gate_gradient
    return limits.gradient if name.startswith("d") else limits.result
