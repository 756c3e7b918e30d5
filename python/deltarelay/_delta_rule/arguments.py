"""The arguments of a call, in the order in which the compiled module and the registered operators take them."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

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
        return Tensors(autocast(self.q), autocast(self.k), autocast(self.v), *self[3:]) if is_autocasting() else self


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


TENSOR_COUNT = len(Tensors._fields)
ARGUMENT_COUNT = TENSOR_COUNT + len(Options._fields)
# The tensors that have a gradient come first.
DIFFERENTIABLE_COUNT = Tensors._fields.index("cu_seqlens")
INITIAL_STATE = Tensors._fields.index("initial_state")
