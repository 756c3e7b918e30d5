"""Turns a call of FLA's recurrences into one of ours."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._documents import Documents
from ._tensors import flat, without_autocast

Results = tuple[Tensor, Tensor | None]


def recurrence(op: str, function: Callable[..., Results], documents: Documents, call: dict[str, Any]) -> Results:
    """`call` has FLA's arguments by name. As in FLA, one that nothing reads has no effect."""
    arguments = documents.guard(_translated, op, documents, call)
    with without_autocast(call["q"]):
        return function(**arguments)


def _translated(op: str, documents: Documents, call: dict[str, Any]) -> dict[str, Any]:
    _refuse_unserved(op, documents, call)
    same = "q k v g beta scale output_final_state use_qk_l2norm_in_kernel use_beta_sigmoid_in_kernel allow_neg_eigval"
    arguments = {name: call[name] for name in same.split()}
    state = call["initial_state"]
    is_narrow = isinstance(state, Tensor) and state.dtype in (torch.bfloat16, torch.float16)
    arguments["initial_state"] = state.float() if is_narrow else state
    arguments["state_v_first"] = _is_v_first(op, call)
    if call.get("use_gate_in_kernel"):
        arguments.update(_gate(op, call))
    arguments.update({name: value for name, value in documents.keywords().items() if value is not None})
    return arguments


def _refuse_unserved(op: str, documents: Documents, call: dict[str, Any]) -> None:
    documents.check_states(op, call["initial_state"], call["output_final_state"])
    for name in ("return_intermediate_states", "head_first"):
        if call.get(name):
            raise ValueError(f"{op}: {name} must be False, got {call[name]!r}")
    if not call.get("use_graph"):
        return
    if documents.cp_context is not None:
        raise ValueError(f"{op}: use_graph must be False under a context, whose boundaries are fixed, got True")
    most, cu_seqlens = call.get("max_num_seqs"), documents.cu_seqlens
    if most is not None and cu_seqlens is not None and len(cu_seqlens) != most + 1:
        raise ValueError(f"{op}: cu_seqlens must have max_num_seqs + 1 = {most + 1} entries, got {len(cu_seqlens)}")


def _is_v_first(op: str, call: dict[str, Any]) -> Any:
    if "transpose_state_layout" not in call:
        return call["state_v_first"]
    if call["state_v_first"]:
        raise ValueError(f"{op}: state_v_first must come without its old name transpose_state_layout, got both")
    warnings.warn(f"{op}: transpose_state_layout is now called state_v_first", DeprecationWarning, stacklevel=6)
    return call["transpose_state_layout"]


def _gate(op: str, call: dict[str, Any]) -> dict[str, Any]:
    gate = {"use_gate_in_kernel": True, "A_log": flat(call.get("A_log")), "dt_bias": flat(call.get("dt_bias"))}
    if op.endswith("kda"):
        gate["lower_bound"], g = call["lower_bound"], call["g"]
        if call.get("safe_gate") and gate["lower_bound"] is None:
            raise ValueError(f"{op}: lower_bound must be a number with safe_gate and use_gate_in_kernel, got None")
        if gate["A_log"] is None and isinstance(g, Tensor):
            gate["A_log"] = g.new_zeros(g.shape[2:3])
    return gate
