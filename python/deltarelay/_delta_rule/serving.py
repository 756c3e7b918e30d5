"""Routes the recurrence's decoding, and its prefill on a pool, to the compiled module."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _native
from .._arguments import Results
from .._context import Context
from .._gradients import wants_gradient
from .._slots import NO_SLOTS, Slots, call_in_place, register_in_place
from .._tracing import is_traced
from .arguments import STRUCTS, Options, Tensors
from .autograd import delta_rule
from .values import refuse_bad_values


def _decode_in_place(tensors: Tensors, options: Options, _: None, slots: Slots) -> Tensor | None:
    return _native.decode(tensors, options, slots, False)[0]


def prefill(
    op: str, tensors: Tensors, options: Options, context: Context | None, slots: Slots, output_final_state: bool
) -> Results:
    output = call_in_place(op, "delta_rule_prefill", _native.prefill, tensors, options, slots, context)
    return output, tensors.initial_state if output_final_state else None


def decode(
    op: str, tensors: Tensors, options: Options, slots: Slots, output_final_state: bool, check_values: bool
) -> Results:
    tensors = tensors.autocast()
    if check_values:
        refuse_bad_values(op, tensors, options)
    if given := slots.first_given():
        if slots.state_indices is None:
            raise ValueError(f"{op}: {given} must come with state_indices, got it alone")
        output = call_in_place(op, "delta_rule_decode_in_place", _decode_in_place, tensors, options, slots)
        return output, tensors.initial_state if output_final_state else None
    if wants_gradient(tensors):
        return delta_rule(op, tensors, options, None, output_final_state)
    tensors = tensors.widened()
    if is_traced(op, tensors.k, tensors):
        output, final_state = torch.ops.deltarelay.delta_rule_decode(*tensors, *options, bool(output_final_state))
        return output, final_state if output_final_state else None
    return _native.decode(tensors, options, NO_SLOTS, output_final_state)


register_in_place("delta_rule_prefill", STRUCTS, _native.prefill, like="v")
register_in_place("delta_rule_decode_in_place", STRUCTS, _decode_in_place, like="v")
