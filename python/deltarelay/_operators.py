"""The operators in `torch.ops.deltarelay`. Tracers see these; eager calls skip the dispatcher, which is slower."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _native
from ._arguments import ARGUMENT_COUNT, DIFFERENTIABLE_COUNT, TENSOR_COUNT, Options, Tensors, on_host

SCHEMA = (
    "Tensor? q, Tensor k, Tensor? v, Tensor g, Tensor beta, Tensor? initial_state, Tensor? A_log, Tensor? dt_bias, "
    "Tensor? cu_seqlens, Tensor? cu_seqlens_cpu, bool kda, float? scale, bool use_qk_l2norm_in_kernel, "
    "bool use_beta_sigmoid_in_kernel, bool allow_neg_eigval, bool state_v_first, bool use_gate_in_kernel, "
    "float? lower_bound, bool allow_fade, bool batch_invariant"
)


def is_tracing() -> bool:
    """Whether torch.compile, or a dispatch mode such as fake tensors, has to see the call as an operator."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def _split(arguments: tuple[Any, ...]) -> tuple[Tensors, Options, tuple[Any, ...]]:
    tensors, options = arguments[:TENSOR_COUNT], arguments[TENSOR_COUNT:ARGUMENT_COUNT]
    return Tensors(*tensors), Options(*options), arguments[ARGUMENT_COUNT:]


def without_none(results: tuple[Tensor | None, ...], model: Tensor) -> tuple[Tensor, ...]:
    """An operator cannot return None, so an empty tensor stands for it."""
    return tuple(model.new_empty(0) if result is None else result for result in results)


def fake_like(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.new_empty(tensor.shape)


def _fake_state(tensors: Tensors, columns: int, v_first: bool = False) -> Tensor:
    documents = tensors.k.shape[0] if tensors.cu_seqlens is None else tensors.cu_seqlens.shape[0] - 1
    matrix = (columns, tensors.k.shape[3]) if v_first else (tensors.k.shape[3], columns)
    return tensors.k.new_empty((documents, tensors.beta.shape[2], *matrix), dtype=torch.float32)


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options, more = _split(arguments)
    return without_none(_native.forward(tensors, options, None, *more), tensors.k)


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options, (output_final_state, save, size) = _split(arguments)
    assert tensors.v is not None
    final_state = _fake_state(tensors, tensors.v.shape[3], options.state_v_first) if output_final_state else None
    if save and size is None:
        size = torch.library.get_ctx().new_dynamic_size()  # The back end decides.
    saved = tensors.k.new_empty(size, dtype=torch.uint8) if save else None
    return without_none((fake_like(tensors.v), final_state, saved), tensors.k)


def _decode(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options, (output_final_state,) = _split(arguments)
    return without_none(_native.decode(tensors, options, (None,) * 5, output_final_state), tensors.k)


def _fake_decode(*arguments: Any) -> tuple[Tensor, ...]:
    return _fake_forward(*arguments, False, None)[:2]


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options, (saved, grad_output, grad_final_state) = _split(arguments)
    return without_none(_native.backward(tensors, options, None, saved, grad_output, grad_final_state, True), tensors.k)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, _, _ = _split(arguments)
    return without_none(tuple(fake_like(tensor) for tensor in tensors[:DIFFERENTIABLE_COUNT]), tensors.k)


def _save_for_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, ctx.options, (ctx.output_final_state, *_) = _split(inputs)
    ctx.save_for_backward(*tensors, output[2])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad_output: Tensor | None, grad_final_state: Tensor | None, _: Any) -> tuple[Any, ...]:
    *tensors, saved = ctx.saved_tensors
    gradients = torch.ops.deltarelay.delta_rule_backward(
        *tensors,
        *ctx.options,
        saved,
        zeros_if_none(grad_output, tensors[2]),
        grad_final_state if ctx.output_final_state else None,
    )
    return tuple(gradients[index] if needed else None for index, needed in enumerate(ctx.needs_input_grad))


def zeros_if_none(grad_output: Tensor | None, v: Tensor) -> Tensor:
    return v.new_zeros(v.shape[-1]).expand(v.shape) if grad_output is None else grad_output


def _state_summary(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options, _ = _split(arguments)
    return _native.state_summary(tensors, options)


def _fake_state_summary(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, _, _ = _split(arguments)
    assert tensors.v is not None
    return _fake_state(tensors, tensors.v.shape[3]), _fake_state(tensors, tensors.k.shape[3])


def _state_gradient_summary(*arguments: Any) -> Tensor:
    tensors, options, (grad_output,) = _split(arguments)
    return _native.state_gradient_summary(tensors, options, grad_output)


def _fake_state_gradient_summary(*arguments: Any) -> Tensor:
    tensors, _, (grad_output,) = _split(arguments)
    return _fake_state(tensors, grad_output.shape[3])


def transitions_with_offsets(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options, (chunk_size,) = _split(arguments)
    tensors = tensors._replace(cu_seqlens=on_host(tensors.cu_seqlens))
    transitions, offsets = _native.chunk_transitions(tensors, options, chunk_size)
    return transitions, torch.tensor(offsets, device=tensors.k.device)


def _fake_transitions(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, _, _ = _split(arguments)
    documents, *matrices = _fake_state(tensors, tensors.k.shape[3]).shape
    slots = torch.library.get_ctx().new_dynamic_size()
    new_empty = tensors.k.new_empty
    return new_empty((slots, *matrices), dtype=torch.float32), new_empty(documents + 1, dtype=torch.int64)


def _register() -> torch.library.Library:
    library = torch.library.Library("deltarelay", "DEF")
    for name, more_arguments, results, implementation, fake in (
        ("delta_rule", ", bool output_final_state, bool save, SymInt? saved_size", 3, _forward, _fake_forward),
        (
            "delta_rule_backward",
            ", Tensor saved, Tensor grad_output, Tensor? grad_final_state",
            DIFFERENTIABLE_COUNT,
            _backward,
            _fake_backward,
        ),
        ("delta_rule_decode", ", bool output_final_state", 2, _decode, _fake_decode),
        ("chunk_transitions", ", SymInt chunk_size", 2, transitions_with_offsets, _fake_transitions),
        ("state_summary", "", 2, _state_summary, _fake_state_summary),
        ("state_gradient_summary", ", Tensor grad_output", 1, _state_gradient_summary, _fake_state_gradient_summary),
    ):
        tags = [torch.Tag.cudagraph_unsafe] if name == "chunk_transitions" else []  # The host reads its boundaries.
        library.define(f"{name}({SCHEMA}{more_arguments}) -> ({', '.join(['Tensor'] * results)})", tags=tags)
        library.impl(name, implementation, "CompositeExplicitAutograd")
        torch.library.register_fake(f"deltarelay::{name}", fake, lib=library)
    torch.library.register_autograd(
        "deltarelay::delta_rule", _gradients, setup_context=_save_for_gradients, lib=library
    )
    return library


_LIBRARY = _register()  # The operators last as long as this object.
