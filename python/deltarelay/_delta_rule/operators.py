"""The delta rule's operators in `torch.ops.deltarelay`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._arguments import on_host
from .._gradients import refuse_second_derivative, zeros_if_none
from .._schemas import grouped
from .._slots import NO_SLOTS
from .._tracing import define, define_gradients, fake_like, fake_saved, without_none
from .arguments import DIFFERENTIABLE_COUNT, STRUCTS, Options, Tensors


def _fake_state(tensors: Tensors, columns: int, v_first: bool = False) -> Tensor:
    documents = tensors.k.shape[0] if tensors.cu_seqlens is None else tensors.cu_seqlens.shape[0] - 1
    matrix = (columns, tensors.k.shape[3]) if v_first else (tensors.k.shape[3], columns)
    return tensors.k.new_empty((documents, tensors.beta.shape[2], *matrix), dtype=torch.float32)


def _forward(
    tensors: Tensors, options: Options, output_final_state: bool, save: bool, size: int | None
) -> tuple[Tensor, ...]:
    return without_none(_native.forward(tensors, options, None, output_final_state, save, size), tensors.k)


def _fake_forward(
    tensors: Tensors, options: Options, output_final_state: bool, save: bool, size: int | None
) -> tuple[Tensor, ...]:
    assert tensors.v is not None
    final_state = _fake_state(tensors, tensors.v.shape[3], options.state_v_first) if output_final_state else None
    saved = fake_saved(tensors.k, size) if save else None
    return without_none((fake_like(tensors.v), final_state, saved), tensors.k)


def _decode(tensors: Tensors, options: Options, output_final_state: bool) -> tuple[Tensor, ...]:
    return without_none(_native.decode(tensors, options, NO_SLOTS, output_final_state), tensors.k)


def _fake_decode(tensors: Tensors, options: Options, output_final_state: bool) -> tuple[Tensor, ...]:
    return _fake_forward(tensors, options, output_final_state, save=False, size=None)[:2]


def _backward(
    tensors: Tensors, options: Options, saved: Tensor, grad_output: Tensor, grad_final_state: Tensor | None
) -> tuple[Tensor, ...]:
    return without_none(_native.backward(tensors, options, None, saved, grad_output, grad_final_state, True), tensors.k)


def _fake_backward(tensors: Tensors, options: Options, *_: Any) -> tuple[Tensor, ...]:
    return without_none(tuple(fake_like(tensor) for tensor in tensors[:DIFFERENTIABLE_COUNT]), tensors.k)


def _save_for_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, ctx.options, ctx.output_final_state, *_ = grouped(STRUCTS, inputs)
    ctx.save_for_backward(*tensors, output[2])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad_output: Tensor | None, grad_final_state: Tensor | None, _: Any) -> tuple[Any, ...]:
    refuse_second_derivative()
    tensors, saved = grouped([Tensors], ctx.saved_tensors)
    gradients = torch.ops.deltarelay.delta_rule_backward(
        *tensors,
        *ctx.options,
        saved,
        zeros_if_none(grad_output, tensors.v),
        grad_final_state if ctx.output_final_state else None,
    )
    return tuple(gradients[index] if needed else None for index, needed in enumerate(ctx.needs_input_grad))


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
    slots = torch.library.get_ctx().new_dynamic_size()
    new_empty = tensors.k.new_empty
    return new_empty((slots, *matrices), dtype=torch.float32), new_empty(documents + 1, dtype=torch.int64)


define("delta_rule", STRUCTS, "bool output_final_state, bool save, SymInt? saved_size", 3, _forward, _fake_forward)
define(
    "delta_rule_backward",
    STRUCTS,
    "Tensor saved, Tensor grad_output, Tensor? grad_final_state",
    DIFFERENTIABLE_COUNT,
    _backward,
    _fake_backward,
)
define_gradients("delta_rule", _save_for_gradients, _gradients)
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
