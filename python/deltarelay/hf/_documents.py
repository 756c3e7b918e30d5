"""Finds the documents in a batch of transformers' arguments."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._context import Context

OP = "deltarelay.hf"
IGNORED_LABEL = -100
ATTENTION_TYPES = "full_attention", "sliding_attention"
LAYER_TYPES = "linear_attention", *ATTENTION_TYPES
INDEXED_LAYER_TYPES = "linear_attention", "indexed_attention"


class Documents:
    """Stands in for the attention mask of every layer. The rows of the batch count as one, back to back.

    It is no tuple or dataclass, so that wrappers which walk a layer's arguments leave it whole.
    """

    def __init__(
        self,
        cu_seqlens: Tensor | None = None,
        packed: bool = True,
        padding_mask: Tensor | None = None,
        context: Context | None = None,
    ) -> None:
        self.cu_seqlens = cu_seqlens  # None under a context.
        self.packed = packed  # Whether some row has more than one document.
        self.padding_mask = padding_mask  # [B, T], False for padding; None where there is none.
        self.context = context

    def boundaries_on(self, device: torch.device) -> Tensor | None:
        """A model may be spread over several devices."""
        return None if self.cu_seqlens is None else self.cu_seqlens.to(device)


class Starts(NamedTuple):
    """On the host."""

    first: Tensor  # bool [B, T]: a document's first token.
    real: Tensor  # bool [B, T]: not padding.
    has_holes: bool  # Whether padding lies within a document.

    @property
    def packed(self) -> bool:
        return bool((self.first.sum(1) > 1).any())

    def cu_seqlens(self) -> Tensor:
        """Padding at the start of a row is a document of its own. Other padding ends the document before it."""
        cuts = self.first.clone()
        cuts[:, :1] = True
        return boundaries_of(cuts.flatten())


def boundaries_of(first: Tensor) -> Tensor:
    return torch.cat([first.nonzero()[:, 0], torch.tensor([len(first)], device=first.device)])


def text_positions(position_ids: Tensor | None) -> Tensor | None:
    """Qwen3.5 may stack the three rotary axes of images, with the positions in the text before them or without."""
    if position_ids is not None and position_ids.dim() == 3 and len(position_ids) == 4:
        return position_ids[0]
    return position_ids


def find_starts(op: str, shape: tuple[int, int], positions: Tensor | None, mask: Tensor | None) -> Starts:
    """A document starts where the mask's number changes, or where a position does not follow the one before.

    After padding, and on rotary axes [A, B, T], positions may skip. There one starts where no position passes the last.
    """
    batch, tokens = shape
    has_axes = positions is not None and positions.dim() == 3
    if positions is not None and tuple(positions.shape[has_axes:]) not in (shape, (1, tokens)):
        raise ValueError(f"{op}: position_ids must have shape [B, T] = {list(shape)}, got {list(positions.shape)}")
    if mask is not None and tuple(mask.shape) != shape:
        raise ValueError(f"{op}: attention_mask must have shape [B, T] = {list(shape)}, got {list(mask.shape)}")
    index = torch.arange(tokens, device="cpu").expand(batch, tokens)
    numbers = torch.ones_like(index) if mask is None else mask.cpu()
    if (numbers < 0).any():
        raise ValueError(f"{op}: attention_mask must hold 0 for padding and positive numbers, got {numbers.min():g}")
    real = numbers.bool()
    positions = index if positions is None else positions.cpu()
    axes = (positions if has_axes else positions[None]).expand(-1, batch, tokens)

    latest = index.masked_fill(~real, -1).cummax(1).values
    before = torch.nn.functional.pad(latest, (1, 0), value=-1)[:, :tokens]  # The last real token before each.
    previous, adjacent = before.clamp_min(0), before == index - 1
    steps = axes - axes.gather(2, previous.expand_as(axes))
    restarts = torch.where(adjacent & (not has_axes), steps[0] != 1, (steps <= 0).all(0))
    first = real & ((before < 0) | restarts | (numbers != numbers.gather(1, previous)))
    return Starts(first, real, bool((real & ~first & ~adjacent).any()))


def require_plain_mask(op: str, mask: Tensor | None) -> None:
    """Beside `cu_seq_lens_q`, a mask must not say anything of its own."""
    if mask is not None and not (mask == 1).all():
        raise ValueError(f"{op}: attention_mask must have no padding with cu_seq_lens_q, and no number but 1, got some")


def first_tokens(op: str, cu_seqlens: Tensor, tokens: int) -> Tensor:
    """`cu_seq_lens_q` on the host, checked, as a flag on each document's first token, up to its last boundary."""
    if not isinstance(cu_seqlens, Tensor) or cu_seqlens.dtype not in (torch.int32, torch.int64):
        got = cu_seqlens.dtype if isinstance(cu_seqlens, Tensor) else type(cu_seqlens).__name__
        raise TypeError(f"{op}: cu_seq_lens_q must be an int32 or int64 tensor, got {got}")
    bounds = cu_seqlens.cpu().long()
    if bounds.dim() != 1 or len(bounds) == 0 or bounds[0] != 0 or (bounds.diff() < 0).any() or bounds[-1] > tokens:
        raise ValueError(f"{op}: cu_seq_lens_q must rise from 0 to at most {tokens}, got {bounds.tolist()}")
    first = torch.zeros(int(bounds[-1]) + 1, dtype=torch.bool, device="cpu")
    first[bounds] = True
    return first[:-1]


def require_every_row(op: str, cu_seqlens: Tensor, batch: int, length: int) -> None:
    """Boundaries that were meant for each row would turn all rows but the first into padding."""
    if batch > 1 and cu_seqlens[-1] <= (batch - 1) * length:
        raise ValueError(
            f"{op}: cu_seq_lens_q must count through all {batch} rows of {length} tokens,"
            f" got an end at {int(cu_seqlens[-1])}"
        )


def next_labels(labels: Tensor, ignored: int = IGNORED_LABEL) -> Tensor:
    """What each position of a row predicts."""
    return torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignored)
