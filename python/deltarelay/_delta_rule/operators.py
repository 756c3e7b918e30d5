"""The delta rule's operators in `torch.ops.deltarelay`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._arguments import on_host
from .._failures import as_operator
from .._saved import fake_saved
from .._schemas import grouped
from .._slots import NO_SLOTS
from .._split import ALONE, Split, define_split
from .._tracing import define, fake_like, without_none
from .arguments import DIFFERENTIABLE_COUNT, STRUCTS, Options, Tensors
from .autograd import gradients, remember


def _fake_state(tensors: Tensors, columns: int, v_first: bool = False, split: Split = ALONE) -> Tensor:
    documents = split.state_rows(tensors.k, tensors.cu_seqlens)
    matrix = (columns, tensors.k.shape[3]) if v_first else (tensors.k.shape[3], columns)
    return tensors.k.new_empty((documents, tensors.beta.shape[2], *matrix), dtype=torch.float32)


def _fake_forward(
    tensors: Tensors, options: Options, split: Split, with_state: bool, save: bool, size: int | None
) -> tuple[Tensor, ...]:
    assert tensors.v is not None
    saved = fake_saved(_native.saved_bytes, tensors, options, split, size) if save else None
    final_state = _fake_state(tensors, tensors.v.shape[3], options.state_v_first, split) if with_state else None
    return without_none((fake_like(tensors.v), final_state, saved), tensors.k)


def _decode(tensors: Tensors, options: Options, output_final_state: bool) -> tuple[Tensor, ...]:
    return without_none(_native.decode(tensors, options, NO_SLOTS, output_final_state), tensors.k)


def _fake_decode(tensors: Tensors, options: Options, output_final_state: bool) -> tuple[Tensor, ...]:
    return _fake_forward(tensors, options, ALONE, output_final_state, save=False, size=None)[:2]


def _fake_backward(tensors: Tensors, *others: Any) -> tuple[Tensor, ...]:
    models = tensors if others[-1] else tensors._replace(initial_state=None)
    return without_none(tuple(map(fake_like, models[:DIFFERENTIABLE_COUNT])), tensors.k)


def _save_for_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, options, split, with_state, *_ = grouped((*STRUCTS, Split), inputs)
    remember(ctx, tensors, options, split, with_state, output)


def _fake_state_summary(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    assert tensors.v is not None
    return _fake_state(tensors, tensors.v.shape[3]), _fake_state(tensors, tensors.k.shape[3])


def _fake_state_gradient_summary(tensors: Tensors, options: Options, grad_output: Tensor) -> Tensor:
    return _fake_state(tensors, grad_output.shape[3])


def transitions_with_offsets(tensors: Tensors, options: Options, chunk_size: int) -> tuple[Tensor, Tensor]:
    tensors = tensors._replace(cu_seqlens=on_host(tensors.cu_seqlens))
    transitions, offsets = _native.chunk_transitions(tensors, options, chunk_size)
    return transitions, torch.tensor(offsets, device=tensors.k.device)


def _fake_transitions(tensors: Tensors, options: Options, chunk_size: int) -> tuple[Tensor, Tensor]:
    documents, *matrices = _fake_state(tensors, tensors.k.shape[3]).shape
    slots: int | torch.SymInt
    if tensors.cu_seqlens is None:
        slots = documents * (1 + (tensors.k.shape[1] + chunk_size - 1) // chunk_size)
    elif tensors.k.is_meta:
        raise ValueError("chunk_transitions: cu_seqlens must be None on meta, as its values size the result, got one")
    else:
        slots = torch.library.get_ctx().new_dynamic_size()
    new_empty = tensors.k.new_empty
    return new_empty((slots, *matrices), dtype=torch.float32), new_empty(documents + 1, dtype=torch.int64)


define_split(
    "delta_rule",
    STRUCTS,
    "bool output_final_state, bool save, SymInt? saved_size",
    3,
    as_operator(_native.forward),
    _fake_forward,
    (_save_for_gradients, gradients),
)
define_split(
    "delta_rule_backward",
    STRUCTS,
    "Tensor saved, Tensor grad_output, Tensor? grad_final_state, bool with_initial_state",
    DIFFERENTIABLE_COUNT,
    as_operator(_native.backward),
    _fake_backward,
)
define("delta_rule_decode", STRUCTS, "bool output_final_state", 2, _decode, _fake_decode)
define("state_summary", STRUCTS, "", 2, _native.state_summary, _fake_state_summary)
define(
    "state_gradient_summary",
    STRUCTS,
    "Tensor grad_output",
    1,
    _native.state_gradient_summary,
    _fake_state_gradient_summary,
)
define(
    "chunk_transitions",
    STRUCTS,
    "SymInt chunk_size",
    2,
    transitions_with_offsets,
    _fake_transitions,
    tags=[torch.Tag.cudagraph_unsafe],  # The host reads its boundaries.
)
