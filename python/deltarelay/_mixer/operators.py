"""The mixer's operators in `torch.ops.deltarelay`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._gradients import refuse_second_derivative, zeros_if_none
from .._schemas import grouped
from .._tracing import define, define_gradients, fake_like, fake_saved, without_none
from .arguments import DIFFERENTIABLE_COUNT, STRUCTS, Options, Tensors


def _forward(tensors: Tensors, options: Options, *others: Any) -> tuple[Tensor, ...]:
    return without_none(_native.mixer_forward(tensors, options, None, *others), tensors.qkv)


def _fake_forward(
    tensors: Tensors, options: Options, with_states: bool, save: bool, size: int | None
) -> tuple[Tensor, ...]:
    qkv = tensors.qkv
    states: list[Tensor | None] = [None, None]
    if with_states:
        documents = qkv.shape[0] if tensors.cu_seqlens is None else tensors.cu_seqlens.shape[0] - 1
        heads, value_dim = tensors.gate.shape[2:]
        key_dim = (qkv.shape[2] - heads * value_dim) // (2 * (options.key_heads or heads))
        shapes = (heads, key_dim, value_dim), tensors.conv_weight.shape
        states = [qkv.new_empty((documents, *shape), dtype=torch.float32) for shape in shapes]
    return without_none((fake_like(tensors.gate), *states, fake_saved(qkv, size) if save else None), qkv)


def _backward(tensors: Tensors, options: Options, *others: Any) -> tuple[Tensor, ...]:
    return without_none(_native.mixer_backward(tensors, options, None, *others), tensors.qkv)


def _fake_backward(tensors: Tensors, options: Options, *_: Any) -> tuple[Tensor, ...]:
    return without_none(tuple(map(fake_like, tensors[:DIFFERENTIABLE_COUNT])), tensors.qkv)


def _save_for_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, ctx.options, ctx.with_states, *_ = grouped(STRUCTS, inputs)
    ctx.save_for_backward(*tensors, output[-1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad_output: Tensor | None, *others: Tensor | None) -> tuple[Any, ...]:
    refuse_second_derivative()
    tensors, saved = grouped([Tensors], ctx.saved_tensors)
    incoming = zeros_if_none(grad_output, tensors.gate), *(others[:2] if ctx.with_states else (None, None))
    gradients = torch.ops.deltarelay.mixer_backward(*tensors, *ctx.options, saved, *incoming)
    return tuple(gradients[index] if needed else None for index, needed in enumerate(ctx.needs_input_grad))


define("mixer", STRUCTS, "bool output_final_state, bool save, SymInt? saved_size", 4, _forward, _fake_forward)
define(
    "mixer_backward",
    STRUCTS,
    "Tensor saved, Tensor grad_output, Tensor? grad_final_state, Tensor? grad_final_conv_state",
    DIFFERENTIABLE_COUNT,
    _backward,
    _fake_backward,
)
define_gradients("mixer", _save_for_gradients, _gradients)
