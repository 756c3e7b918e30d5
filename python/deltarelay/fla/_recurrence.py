"""Turns a call of FLA's recurrences into one of ours."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._documents import Documents
from ._tensors import flat, without_autocast

Results = tuple[Tensor, Tensor | None]


class Gate(NamedTuple):
    """The arguments of `use_gate_in_kernel`. Without it, FLA ignores them."""

    A_log: Tensor | None
    dt_bias: Tensor | None
    lower_bound: float | None = None


def kda_gate(g: Tensor, a_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None) -> Gate:
    return Gate(g.new_zeros(g.shape[2:3]) if a_log is None and isinstance(g, Tensor) else a_log, dt_bias, lower_bound)


def recurrence(
    op: str,
    function: Callable[..., Results],
    documents: Documents,
    tensors: tuple[Tensor, Tensor, Tensor, Tensor | None],
    gate: Gate | None,
    further: dict[str, Any],
    **options: Any,
) -> Results:
    """`tensors` are q, k, v and g. `further` are the keywords outside FLA's signature, of which it reads few."""
    options.update(documents.guard(_states, op, documents, further, options))
    options.update({name: value for name, value in documents.keywords().items() if value is not None})
    if gate is not None:
        options.update(A_log=flat(gate.A_log), dt_bias=flat(gate.dt_bias), lower_bound=gate.lower_bound)
    with without_autocast(tensors[0]):
        return function(*tensors, use_gate_in_kernel=gate is not None, **options)


def check_chunked(op: str, documents: Documents, intermediate: bool, use_graph: bool, most: int | None) -> None:
    if intermediate:
        raise ValueError(f"{op}: return_intermediate_states must be False, got {intermediate!r}")
    if use_graph and documents.cp_context is not None:
        raise ValueError(f"{op}: use_graph must be False under a context, whose boundaries are fixed, got True")
    cu_seqlens = documents.cu_seqlens
    if use_graph and most is not None and cu_seqlens is not None and len(cu_seqlens) != most + 1:
        raise ValueError(f"{op}: cu_seqlens must have max_num_seqs + 1 = {most + 1} entries, got {len(cu_seqlens)}")


def check_safe_gate(op: str, gate: Gate | None) -> None:
    if gate is not None and gate.lower_bound is None:
        raise ValueError(f"{op}: lower_bound must be a number with safe_gate and use_gate_in_kernel, got None")


def check_recurrent_gdn(op: str, documents: Documents, further: dict[str, Any], decays: dict[str, Any]) -> None:
    if unknown := [name for name in further if name != "transpose_state_layout"]:
        raise TypeError(f"{op}: keywords must be those of its signature, got {', '.join(unknown)}")
    if decays and documents.cp_context is not None:
        raise ValueError(f"{op}: {' and '.join(decays)} must be None under a context, got a tensor")


def _states(op: str, documents: Documents, further: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    state, v_first = options["initial_state"], options["state_v_first"]
    documents.check_states(op, state, options["output_final_state"])
    if further.get("head_first"):
        raise ValueError(f"{op}: head_first must be False, got {further['head_first']!r}")
    if "transpose_state_layout" in further:
        if v_first:
            raise ValueError(f"{op}: state_v_first must come without its old name transpose_state_layout, got both")
        warnings.warn(f"{op}: transpose_state_layout is now called state_v_first", DeprecationWarning, stacklevel=5)
        v_first = further["transpose_state_layout"]
    is_narrow = isinstance(state, Tensor) and state.dtype in (torch.bfloat16, torch.float16)
    return {"initial_state": state.float() if is_narrow else state, "state_v_first": v_first}
