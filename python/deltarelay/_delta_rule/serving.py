"""Routes the recurrence's decoding, and its prefill on a pool, to the compiled module."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._arguments import Results
from .._gradients import wants_gradient
from .._slots import Slots, call_in_place, register_in_place
from .._tracing import is_tracing
from .arguments import Options, Tensors
from .autograd import delta_rule
from .operators import SCHEMA, split_arguments
from .values import refuse_bad_values

_NO_SLOTS = Slots()


def _prefill(*arguments: Any) -> Tensor:
    tensors, options, slots = split_arguments(arguments)
    return _native.prefill(tensors, options, slots)


def _decode_in_place(*arguments: Any) -> Tensor:
    tensors, options, slots = split_arguments(arguments)
    return _native.decode(tensors, options, slots, False)[0]


def prefill(op: str, tensors: Tensors, options: Options, slots: Slots, output_final_state: bool) -> Results:
    output = call_in_place(op, "delta_rule_prefill", _prefill, tensors, *options, *slots)
    return output, tensors.initial_state if output_final_state else None


def decode(
    op: str, tensors: Tensors, options: Options, slots: Slots, output_final_state: bool, check_values: bool
) -> Results:
    tensors = tensors.autocast()
    if check_values:
        refuse_bad_values(op, tensors, options)
    if slots.any_given():
        if slots.state_indices is None:
            raise ValueError(f"{op}: has_initial_state and num_accepted_tokens must come with state_indices, got none")
        output = call_in_place(op, "delta_rule_decode_in_place", _decode_in_place, tensors, *options, *slots)
        return output, tensors.initial_state if output_final_state else None
    if wants_gradient(tensors):
        return delta_rule(tensors, options, None, output_final_state)
    if is_tracing():
        output, final_state = torch.ops.deltarelay.delta_rule_decode(*tensors, *options, bool(output_final_state))
        return output, final_state if output_final_state else None
    return _native.decode(tensors, options, _NO_SLOTS, output_final_state)


register_in_place("delta_rule_prefill", SCHEMA, _prefill, Tensors._fields.index("v"))
register_in_place("delta_rule_decode_in_place", SCHEMA, _decode_in_place, Tensors._fields.index("v"))
