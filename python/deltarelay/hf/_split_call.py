"""The forward of a model with a head and a group. Some arguments and results would mean something else in a shard."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._tracing import untraced
from ._cache import cache_among
from ._documents import OP
from ._forwards import Forward
from ._routers import Routers


def split_forward(
    stock: Forward, names: tuple[str, ...], model: Any, decoder: Any, /, *given: Any, **arguments: Any
) -> Any:
    """`names` are those of the stock forward's positional parameters."""
    named = dict(zip(names, given, strict=False)) | arguments
    switch = vars(decoder).get("_deltarelay_switch")  # Within another package's wrapper, this forward outlasts it.
    if switch is None or switch.group is None or cache_among(named) is not None or "cp_routers" in named:
        return stock(*given, **arguments)
    _check(named)
    if not Routers.are_read(model, named):
        return stock(*given, **arguments)
    routers = Routers()
    result = stock(**named | {"cp_routers": routers, "return_dict": True})
    result = untraced(routers.shared, result, model, switch.group, named.get("attention_mask"))
    return result.to_tuple() if named.get("return_dict") is False else result


def _check(arguments: Mapping[str, Any]) -> None:
    kept = arguments.get("logits_to_keep")
    if isinstance(kept, int) and kept:
        raise ValueError(f"{OP}: logits_to_keep must be 0 in a split call, or indices into the shard, got {kept}")
    if arguments.get("labels") is not None and arguments.get("shift_labels") is None:
        raise ValueError(f"{OP}: labels must go through shard_batch for a split call, got them without shift_labels")
