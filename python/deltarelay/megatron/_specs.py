"""Puts deltarelay's modules into a copy of one of Megatron's specs."""

from __future__ import annotations

import copy
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any, TypeVar

from ._release import check_release

Spec = TypeVar("Spec")


def convert_spec(spec: Spec, *, attention: bool = True) -> Spec:
    """A copy of `spec` with deltarelay's GDN, KDA and core attention. The model keeps its parameters and checkpoints.

    Args:
        spec: that of a module, a layer, a block or a hybrid stack, or a list of them.
        attention: False leaves the core attention as it is.
    """
    check_release()
    from megatron.core.extensions.transformer_engine import TEDotProductAttention
    from megatron.core.ssm import gated_delta_net
    from megatron.core.transformer import dot_product_attention, spec_utils

    from ._attention import DotProductAttention
    from ._recurrence import GatedDeltaNet, KimiDeltaAttention

    if not isinstance(attention, bool):
        raise TypeError(f"convert_spec: attention must be a bool, got {attention!r}")
    pairs = [(gated_delta_net.GatedDeltaNet, GatedDeltaNet), (gated_delta_net.KimiDeltaAttention, KimiDeltaAttention)]
    if attention:
        pairs += [(dot_product_attention.DotProductAttention, DotProductAttention)]
        pairs += [(TEDotProductAttention, DotProductAttention)]
    found: list[Any] = []

    def convert(part: Any) -> Any:
        if (ours := _replacement(part, pairs)) is not None:
            found.append(ours)
            return ours
        if type(part) in (list, tuple):
            return type(part)(map(convert, part))
        if isinstance(part, partial):
            return partial(convert(part.func), *part.args, **{name: convert(x) for name, x in part.keywords.items()})
        if not is_dataclass(part) or isinstance(part, type):
            return part
        part = copy.copy(part)
        if isinstance(part, spec_utils.ModuleSpec) and isinstance(part.module, tuple):
            part.module = spec_utils.import_module(part.module)
        vars(part).update({field.name: convert(getattr(part, field.name)) for field in fields(part)})
        return part

    converted: Spec = convert(spec)
    if not found:
        wanted = "GatedDeltaNet, KimiDeltaAttention" + ", DotProductAttention, TEDotProductAttention" * attention
        raise ValueError(f"convert_spec: spec must name one of {wanted}, got a {type(spec).__name__} with none")
    return converted


def _replacement(part: Any, pairs: list[tuple[Any, Any]]) -> Any:
    for stock, ours in pairs:
        if part is stock:
            return ours
        if isinstance(part, type) and ours in part.__mro__:
            return part
        if isinstance(part, type) and stock in part.__mro__:
            raise ValueError(
                f"convert_spec: spec must name Megatron's own {stock.__name__}, got its subclass"
                f" {part.__module__}.{part.__name__}. Derive that from deltarelay.megatron.{ours.__name__}"
            )
    return None
