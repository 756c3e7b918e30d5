"""The arguments of a call, which the compiled module reads by name. The operators' schemas derive from them."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

OP = "delta_mixer"
Results = tuple[Tensor, Tensor | None, Tensor | None]  # The output, and the two final states.


class Tensors(NamedTuple):
    qkv: Tensor
    g: Tensor
    beta: Tensor
    gate: Tensor
    conv_weight: Tensor
    conv_bias: Tensor | None = None
    norm_weight: Tensor | None = None
    A_log: Tensor | None = None
    dt_bias: Tensor | None = None
    initial_state: Tensor | None = None
    initial_conv_state: Tensor | None = None
    cu_seqlens: Tensor | None = None


class Options(NamedTuple):
    key_heads: int | None
    recompute: bool
    scale: float | None = None
    allow_neg_eigval: bool = False
    lower_bound: float | None = None
    allow_fade: bool = True
    eps: float | None = None
    silu: bool = True
    state_v_first: bool = False


STRUCTS = Tensors, Options
# The tensors that have a gradient come first.
DIFFERENTIABLE_COUNT = Tensors._fields.index("cu_seqlens")
