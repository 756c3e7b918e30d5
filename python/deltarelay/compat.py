"""`varlen_attention` with the conventions of Ascend's FlashAttentionScore operator in its TND layout."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ._attention import Window, varlen_attention

__all__ = ["flash_attention_score"]

_OP = "flash_attention_score"
_FAR = 2**31 - 1
_STATISTIC_COPIES = 8
_COMPRESSED_MASK = 2048


def flash_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    real_shift: Tensor | None = None,
    drop_mask: Tensor | None = None,
    padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    prefix: Sequence[int] | Tensor | None = None,
    actual_seq_qlen: Sequence[int] | Tensor | None = None,
    actual_seq_kvlen: Sequence[int] | Tensor | None = None,
    head_num: int | None = None,
    keep_prob: float = 1.0,
    scale_value: float = 1.0,
    pre_tokens: int = _FAR,
    next_tokens: int = _FAR,
    inner_precise: int = 0,
    input_layout: str = "TND",
    sparse_mode: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Packed softmax attention, differentiable in query, key and value.

    Args:
        query, key, value: [Tq, H, D], [Tk, HK, D] and [Tk, HK, DV].
        attn_mask: bool or uint8, where True hides. In modes 0 and 1 it has at least the rows and columns of the longest
            document, and each document reads its top-left corner. Modes 2 to 4 need none, and accept the [2048, 2048]
            upper triangle that Ascend asks for.
        actual_seq_qlen, actual_seq_kvlen: each document's end, with no leading zero. Zeros after the last end are
            padding. They are read on the host.
        head_num: H, if given.
        scale_value: multiplies the scores. Its default is 1, not D ** -0.5.
        pre_tokens, next_tokens: how far the band reaches before and after the diagonal.
        inner_precise: from 0 to 2, with no effect: sums are in float32, and a query that sees no key always gives 0.
        sparse_mode: 0 is full attention, or with `attn_mask` that mask within a top-left band; 1 is `attn_mask` alone;
            2 is top-left causal; 3 is bottom-right causal; 4 is a bottom-right band.
        real_shift, drop_mask, padding_mask, prefix, keep_prob, input_layout: must keep their defaults.

    Returns:
        (softmax_max, softmax_sum, attention_out). The statistics are float32 [Tq, H, 8], in the order of the
        tokens, with each value repeated.
    """
    absent = {"real_shift": real_shift, "drop_mask": drop_mask, "padding_mask": padding_mask, "prefix": prefix}
    refused = [f"{name} (must be None)" for name, given in absent.items() if given is not None]
    if keep_prob != 1:
        refused.append(f"keep_prob={keep_prob!r} (must be 1)")
    if inner_precise not in range(3):
        refused.append(f"inner_precise={inner_precise!r} (must be from 0 to 2)")
    if input_layout != "TND":
        refused.append(f"input_layout={input_layout!r} (must be 'TND')")
    if sparse_mode not in range(5):
        refused.append(f"sparse_mode={sparse_mode!r} (must be from 0 to 4)")
    if sparse_mode in (2, 3, 4) and attn_mask is not None and not _is_compressed_mask(attn_mask):
        refused.append(f"attn_mask (with sparse_mode={sparse_mode}, must be None or the [2048, 2048] upper triangle)")
    if refused:
        raise NotImplementedError(f"{_OP}: cannot honour {', '.join(refused)}")

    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor) or tensor.dim() != 3:
            raise ValueError(f"{_OP}: {name} must be a tensor [T, N, D], got {_describe(tensor)}")
    if head_num is not None and head_num != query.shape[1]:
        raise ValueError(f"{_OP}: head_num must be the {query.shape[1]} heads of query, got {head_num}")
    queries = _boundaries("actual_seq_qlen", actual_seq_qlen, len(query))
    keys = _boundaries("actual_seq_kvlen", actual_seq_kvlen, len(key))
    if len(queries) != len(keys):
        raise ValueError(f"{_OP}: actual_seq_kvlen must hold {len(queries) - 1} ends, got {len(keys) - 1}")

    mask = None
    if sparse_mode == 1 or (sparse_mode == 0 and attn_mask is not None):
        mask = _packed_mask(attn_mask, queries, keys, len(query), len(key))
    banded = sparse_mode == 4 or (sparse_mode == 0 and mask is not None)
    window: Window = (pre_tokens, next_tokens) if banded else (None, None)
    output, *statistics = varlen_attention(
        query,
        key,
        value,
        torch.tensor(queries, device="cpu"),
        torch.tensor(keys, device="cpu"),
        causal=sparse_mode in (2, 3),
        window=window,
        bottom_right=sparse_mode in (3, 4),
        mask=mask,
        scale=scale_value,
        return_stats=True,
    )
    row_max, row_sum = (each[..., None].repeat(1, 1, _STATISTIC_COPIES) for each in statistics)
    return row_max, row_sum, output


def _describe(value: object) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def _is_compressed_mask(mask: Tensor) -> bool:
    if not isinstance(mask, Tensor) or mask.shape != (_COMPRESSED_MASK, _COMPRESSED_MASK):
        return False
    return torch.equal(mask != 0, torch.ones_like(mask, dtype=torch.bool).triu_(1))


def _boundaries(name: str, ends: Sequence[int] | Tensor | None, tokens: int) -> list[int]:
    given = [tokens] if ends is None else ends.tolist() if isinstance(ends, Tensor) else ends
    if not isinstance(given, Sequence) or not all(isinstance(end, int) for end in given):
        raise TypeError(f"{_OP}: {name} must be a list of integers, got {ends!r}")
    boundaries = [0, *given]
    while len(boundaries) > 1 and boundaries[-1] == 0:
        boundaries.pop()
    if any(before > after for before, after in pairwise([*boundaries, tokens])):
        raise ValueError(f"{_OP}: {name} must be cumulative ends from 0 to {tokens}, got {list(given)}")
    return boundaries + boundaries[-1:] * (1 + len(given) - len(boundaries))  # Padding becomes empty documents.


def _packed_mask(hidden: Tensor | None, queries: list[int], keys: list[int], rows: int, columns: int) -> Tensor:
    """[rows, columns], True where a key shows. Only the documents' blocks are read, so the rows overlap in memory."""
    lengths = [[end - begin for begin, end in pairwise(side)] for side in (queries, keys)]
    tallest, widest = (max(side, default=0) for side in lengths)
    if not isinstance(hidden, Tensor) or hidden.dtype not in (torch.bool, torch.uint8):
        raise TypeError(f"{_OP}: attn_mask must be a bool or uint8 tensor, got {_describe(hidden)}")
    if hidden.dim() != 2 or hidden.shape[0] < tallest or hidden.shape[1] < widest:
        raise ValueError(f"{_OP}: attn_mask must have shape [{tallest}, {widest}] or larger, got {list(hidden.shape)}")
    shown = hidden == 0
    memory = shown.new_zeros(rows * widest + columns)
    for query, key, height, width in zip(queries[:-1], keys[:-1], *lengths, strict=True):
        memory.as_strided((height, width), (widest, 1), query * widest + key).copy_(shown[:height, :width])
    return memory.as_strided((rows, columns), (widest, 1))
