"""How a context reaches an operator, which takes only tensors and numbers, and the operators that take one."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import SymInt, Tensor
from torch._library.effects import EffectType
from torch.utils.checkpoint import CheckpointPolicy

from . import _native
from ._schemas import Structs
from ._tracing import LIBRARY, define, define_gradients

_IDS = count()
_OWNERS: WeakValueDictionary[int, Owner] = WeakValueDictionary()


class Owner(bytearray):
    """Holds the library's context. Its bytes are the id that finds it, and a tensor over them keeps it alive."""

    def __init__(self, native: _native.Context) -> None:
        self.native, self.id, self.ranges = native, next(_IDS), native.shard
        super().__init__(self.id.to_bytes(8, sys.byteorder))
        _OWNERS[self.id] = self
        self.may_be_cut_otherwise = native.differs_from_zigzag_row  # Until `shard` is called.

    def warn_of_another_cut(self) -> None:
        if self.may_be_cut_otherwise:
            self.may_be_cut_otherwise = False
            warnings.warn(
                "deltarelay: layout 'zigzag' cuts each document, and these tokens did not come from the context's "
                "shard. If you cut the whole row into 2P parts, as FLA does, pass layout='zigzag_row'",
                stacklevel=1,  # From one place, Python shows it once for all contexts.
            )

    @cached_property
    def positions(self) -> Tensor:
        """This rank's tokens among all, on the host."""
        with torch.inference_mode(False), torch.device("cpu"):
            begins, ends = torch.tensor(self.ranges, dtype=torch.int64).view(-1, 2).T
            shifts: Tensor = (ends - (ends - begins).cumsum(0)).repeat_interleave(ends - begins)
            return shifts + torch.arange(len(shifts))


class Split(NamedTuple):
    """A context, or none. In a compiled graph the id comes as `handle`, an input whose value the graph never sees."""

    context_id: int | None = None
    handle: Tensor | None = None
    documents: int | SymInt | None = None
    forward_place: int | None = None  # In a backward: where its forward stood among the context's calls.

    def owner(self) -> Owner:
        context_id: Any = self.context_id if self.handle is None else self.handle.tolist()[0]
        owner = _OWNERS.get(context_id)
        if owner is None:
            raise RuntimeError("deltarelay: cp_context must be kept until the backward has run, got one that is gone")
        return owner

    def operator(self, name: str) -> Any:
        return getattr(torch.ops.deltarelay, name if self.handle is None else f"ordered_{name}")

    def state_rows(self, model: Tensor, cu_seqlens: Tensor | None) -> Any:
        """N, for `model` [B, T, ...]."""
        if self.documents is not None:
            return model.shape[0] * self.documents
        return model.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


ALONE = Split()


def keep(ctx: Any, split: Split) -> None:
    """Lets a backward find the context. A compiled graph saves the handle by itself."""
    ctx.split, ctx.owner = split, None if split.context_id is None else split.owner()
    if ctx.owner is not None:
        ctx.split = split._replace(forward_place=ctx.owner.native.compared_calls)


def define_split(
    name: str,
    structs: Structs,
    others: str,
    results: int,
    implementation: Callable[..., Any],
    fake: Callable[..., Any],
    gradients: tuple[Callable[..., None], Callable[..., Any]] | None = None,
) -> None:
    """`define`, with a `Split` after the structs, and `define_gradients`.

    Ranks compile different graphs, since their shards differ. Those call `ordered_<name>`, an effect, which a compiler
    neither drops, merges, repeats nor moves past another. Its messages follow the layout, so no CUDA graph holds it.
    """

    def fake_ordered(*arguments: Any) -> Any:
        if "recompute" in (meta := torch.fx.traceback.get_current_meta()):  # PyTorch 2.11 would repeat it, and fail.
            meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return fake(*arguments)

    structs, ordered, tags = (*structs, Split), f"ordered_{name}", [torch.Tag.cudagraph_unsafe]
    define(name, structs, others, results, implementation, fake)
    # Inductor fails on an effect that has several results and a size that only the call knows. A list is one result.
    define(ordered, structs, others, 1 if results == 1 else None, implementation, fake_ordered, tags)
    if gradients is not None:
        save, backward = gradients
        define_gradients(name, save, backward)
        define_gradients(ordered, save, backward if results == 1 else lambda ctx, incoming: backward(ctx, *incoming))
    LIBRARY._register_effectful_op(f"deltarelay::{ordered}", EffectType.ORDERED)
