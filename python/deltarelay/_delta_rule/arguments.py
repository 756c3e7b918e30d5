"""The arguments of a call, which the compiled module reads by name. The operators' schemas derive from them."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from .._arguments import widened
from .._autocast import autocast, is_autocasting


class Tensors(NamedTuple):
    q: Tensor | None
    k: Tensor
    v: Tensor | None
    g: Tensor
    beta: Tensor
    initial_state: Tensor | None = None
    A_log: Tensor | None = None
    dt_bias: Tensor | None = None
    cu_seqlens: Tensor | None = None
    cu_seqlens_cpu: Tensor | None = None

    def autocast(self) -> Tensors:
        if not is_autocasting():
            return self
        return self._replace(q=autocast(self.q), k=autocast(self.k), v=autocast(self.v))

    def widened(self) -> Tensors:
        state = widened(self.initial_state)
        return self if state is self.initial_state else self._replace(initial_state=state)


class Options(NamedTuple):
    kda: bool
    scale: float | None = None
    use_qk_l2norm_in_kernel: bool = False
    use_beta_sigmoid_in_kernel: bool = False
    allow_neg_eigval: bool = False
    state_v_first: bool = False
    use_gate_in_kernel: bool = False
    lower_bound: float | None = None
    allow_fade: bool = True
    batch_invariant: bool = False

    def op(self) -> str:
        return "chunk_kda" if self.kda else "chunk_gated_delta_rule"


STRUCTS = Tensors, Options
# The tensors that have a gradient come first.
DIFFERENTIABLE_COUNT = Tensors._fields.index("cu_seqlens")
INITIAL_STATE = Tensors._fields.index("initial_state")
