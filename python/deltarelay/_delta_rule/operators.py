"""The delta rule's operators in `torch.ops.deltarelay`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._arguments import on_host
from .._gradients import refuse_second_derivative, zeros_if_none
from .._tracing import define, define_gradients, fake_like, without_none
from .arguments import ARGUMENT_COUNT, DIFFERENTIABLE_COUNT, TENSOR_COUNT, Options, Tensors

SCHEMA = (
    "Tensor? q, Tensor k, Tensor? v, Tensor g, Tensor beta, Tensor? initial_state, Tensor? A_log, Tensor? dt_bias, "
    "Tensor? cu_seqlens, Tensor? cu_seqlens_cpu, bool kda, float? scale, bool use_qk_l2norm_in_kernel, "
    "bool use_beta_sigmoid_in_kernel, bool allow_neg_eigval, bool state_v_first, bool use_gate_in_kernel, "
    "float? lower_bound, bool allow_fade, bool batch_invariant"
)


def split_arguments(arguments: tuple[Any, ...]) -> tuple[Tensors, Options, tuple[Any, ...]]:
    tensors, options = arguments[:TENSOR_COUNT], arguments[TENSOR_COUNT:ARGUMENT_COUNT]
    return Tensors(*tensors), Options(*options), arguments[ARGUMENT_COUNT:]


def _fake_state(tensors: Tensors, columns: int, v_first: bool = False) -> Tensor:
    documents = tensors.k.shape[0] if tensors.cu_seqlens is None else tensors.cu_seqlens.shape[0] - 1
    matrix = (columns, tensors.k.shape[3]) if v_first else (tensors.k.shape[3], columns)
    return tensors.k.new_empty((documents, tensors.beta.shape[2], *matrix), dtype=torch.float32)


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options, more = split_arguments(arguments)
    return without_none(_native.forward(tensors, options, None, *more), tensors.k)


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options, (output_final_state, save, size) = split_arguments(arguments)
    assert tensors.v is not None
    final_state = _fake_state(tensors, tensors.v.shape[3], options.state_v_first) if output_final_state else None
    if save and size is None:
        size = torch.library.get_ctx().new_dynamic_size()  # The back end decides.
    saved = tensors.k.new_empty(size, dtype=torch.uint8) if save else None
    return without_none((fake_like(tensors.v), final_state, saved), tensors.k)


def _decode(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options, (output_final_state,) = split_arguments(arguments)
    return without_none(_native.decode(tensors, options, (None,) * 5, output_final_state), tensors.k)


def _fake_decode(*arguments: Any) -> tuple[Tensor, ...]:
    return _fake_forward(*arguments, False, None)[:2]


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options, (saved, grad_output, grad_final_state) = split_arguments(arguments)
    return without_none(_native.backward(tensors, options, None, saved, grad_output, grad_final_state, True), tensors.k)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, _, _ = split_arguments(arguments)
    return without_none(tuple(fake_like(tensor) for tensor in tensors[:DIFFERENTIABLE_COUNT]), tensors.k)


def _save_for_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, ctx.options, (ctx.output_final_state, *_) = split_arguments(inputs)
    ctx.save_for_backward(*tensors, output[2])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad_output: Tensor | None, grad_final_state: Tensor | None, _: Any) -> tuple[Any, ...]:
    refuse_second_derivative()
    *tensors, saved = ctx.saved_tensors
    gradients = torch.ops.deltarelay.delta_rule_backward(
        *tensors,
        *ctx.options,
        saved,
        zeros_if_none(grad_output, tensors[2]),
        grad_final_state if ctx.output_final_state else None,
    )
    return tuple(gradients[index] if needed else None for index, needed in enumerate(ctx.needs_input_grad))


def _state_summary(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options, _ = split_arguments(arguments)
    return _native.state_summary(tensors, options)


def _fake_state_summary(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, _, _ = split_arguments(arguments)
    assert tensors.v is not None
    return _fake_state(tensors, tensors.v.shape[3]), _fake_state(tensors, tensors.k.shape[3])


def _state_gradient_summary(*arguments: Any) -> Tensor:
    tensors, options, (grad_output,) = split_arguments(arguments)
    return _native.state_gradient_summary(tensors, options, grad_output)


def _fake_state_gradient_summary(*arguments: Any) -> Tensor:
    tensors, _, (grad_output,) = split_arguments(arguments)
    return _fake_state(tensors, grad_output.shape[3])


def transitions_with_offsets(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options, (chunk_size,) = split_arguments(arguments)
    tensors = tensors._replace(cu_seqlens=on_host(tensors.cu_seqlens))
    transitions, offsets = _native.chunk_transitions(tensors, options, chunk_size)
    return transitions, torch.tensor(offsets, device=tensors.k.device)


def _fake_transitions(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, _, _ = split_arguments(arguments)
    documents, *matrices = _fake_state(tensors, tensors.k.shape[3]).shape
    slots = torch.library.get_ctx().new_dynamic_size()
    new_empty = tensors.k.new_empty
    return new_empty((slots, *matrices), dtype=torch.float32), new_empty(documents + 1, dtype=torch.int64)


define("delta_rule", f"{SCHEMA}, bool output_final_state, bool save, SymInt? saved_size", 3, _forward, _fake_forward)
define(
    "delta_rule_backward",
    f"{SCHEMA}, Tensor saved, Tensor grad_output, Tensor? grad_final_state",
    DIFFERENTIABLE_COUNT,
    _backward,
    _fake_backward,
)
define_gradients("delta_rule", _save_for_gradients, _gradients)
define("delta_rule_decode", f"{SCHEMA}, bool output_final_state", 2, _decode, _fake_decode)
define("state_summary", SCHEMA, 2, _state_summary, _fake_state_summary)
define(
    "state_gradient_summary", f"{SCHEMA}, Tensor grad_output", 1, _state_gradient_summary, _fake_state_gradient_summary
)
define(
    "chunk_transitions",
    f"{SCHEMA}, SymInt chunk_size",
    2,
    transitions_with_offsets,
    _fake_transitions,
    tags=[torch.Tag.cudagraph_unsafe],  # The host reads its boundaries.
)
