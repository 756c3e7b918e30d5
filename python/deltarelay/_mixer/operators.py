"""The mixer's operators in `torch.ops.deltarelay`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._failures import as_operator
from .._saved import fake_saved
from .._schemas import grouped
from .._split import Split, define_split
from .._tracing import fake_like, without_none
from .arguments import DIFFERENTIABLE_COUNT, STRUCTS, Options, Tensors
from .autograd import gradients, remember


def _fake_forward(
    tensors: Tensors, options: Options, split: Split, with_states: bool, save: bool, size: int | None
) -> tuple[Tensor, ...]:
    saved = fake_saved(_native.mixer_saved_bytes, tensors, options, split, size) if save else None
    qkv = tensors.qkv
    states: list[Tensor | None] = [None, None]
    if with_states:
        documents = split.state_rows(qkv, tensors.cu_seqlens)
        heads, value_dim = tensors.gate.shape[2:]
        key_dim = (qkv.shape[2] - heads * value_dim) // (2 * (options.key_heads or heads))
        shapes = (heads, key_dim, value_dim), tensors.conv_weight.shape
        states = [qkv.new_empty((documents, *shape), dtype=torch.float32) for shape in shapes]
    return without_none((fake_like(tensors.gate), *states, saved), qkv)


def _fake_backward(tensors: Tensors, options: Options, *_: Any) -> tuple[Tensor, ...]:
    return without_none(tuple(map(fake_like, tensors[:DIFFERENTIABLE_COUNT])), tensors.qkv)


def _save_for_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, options, split, with_states, *_ = grouped((*STRUCTS, Split), inputs)
    remember(ctx, tensors, options, split, with_states, output)


define_split(
    "mixer",
    STRUCTS,
    "bool output_final_state, bool save, SymInt? saved_size",
    4,
    as_operator(_native.mixer_forward),
    _fake_forward,
    (_save_for_gradients, gradients),
)
define_split(
    "mixer_backward",
    STRUCTS,
    "Tensor saved, Tensor grad_output, Tensor? grad_final_state, Tensor? grad_final_conv_state",
    DIFFERENTIABLE_COUNT,
    as_operator(_native.mixer_backward),
    _fake_backward,
)
