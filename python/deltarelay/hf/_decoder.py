"""The forward of a model's stack of layers: it finds the documents once, and hands them to every layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._context import Context, build_cp_context
from ._cache import cache_among, has_history
from ._documents import Documents, find_starts, text_positions

OP = "deltarelay.hf"


def decoder_forward(
    stock: Callable[..., Any], names: tuple[str, ...], group: dist.ProcessGroup | None, /, *given: Any, **arguments: Any
) -> Any:
    """`names` are those of the stock forward's positional parameters."""
    arguments.update(zip(names, given, strict=False))
    context, cache, mask = arguments.pop("cp_context", None), cache_among(arguments), arguments.get("attention_mask")
    tokens = arguments.get("inputs_embeds") if arguments.get("input_ids") is None else arguments["input_ids"]
    positions, cu_seqlens = text_positions(arguments.get("position_ids")), arguments.get("cu_seq_lens_q")
    prepared = mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2)
    if tokens is None:
        return stock(**arguments)  # It says what is missing.

    documents: Documents | None
    if context is not None or (group is not None and cache is None):
        if prepared or cache is not None:
            raise ValueError(f"{OP}: a split call must have no cache and no prepared attention_mask, got one")
        documents = Documents(context=_checked(context, arguments) or _context_of(group, tokens, positions, mask))
    elif cache is not None and (prepared or has_history(cache)):
        if cu_seqlens is not None and len(cu_seqlens) - 1 > len(tokens):
            raise _packed_with_cache()
        documents = None
    else:
        padding_mask = mask.get("linear_attention") if isinstance(mask, dict) else None if prepared else mask
        documents = _documents_of(tokens, positions, padding_mask, cu_seqlens)

    if documents is not None:
        if documents.packed:
            if cache is not None:
                raise _packed_with_cache()
            arguments["use_cache"] = False
        attention_mask = mask.get("full_attention") if isinstance(mask, dict) else mask if prepared else documents
        arguments["attention_mask"] = {"linear_attention": documents, "full_attention": attention_mask}
    return stock(**arguments)


def _packed_with_cache() -> ValueError:
    return ValueError(f"{OP}: each row must be one document where a cache is passed, got packed documents")


def _checked(context: Context | None, arguments: dict[str, Any]) -> Context | None:
    if context is not None and arguments.get("position_ids") is None:
        raise ValueError(f"{OP}: position_ids must come with cp_context, got none")
    if context is not None and arguments.get("attention_mask") is not None:
        raise ValueError(f"{OP}: attention_mask must be None with cp_context, whose boundaries replace it, got one")
    return context


def _documents_of(
    tokens: Tensor, positions: Tensor | None, mask: Tensor | None, cu_seqlens: Tensor | None
) -> Documents | None:
    """None where only transformers' own masks can describe the batch. The host waits unless it needs no values."""
    batch, length = tokens.shape[:2]
    if cu_seqlens is not None:
        if mask is not None and not mask.all():
            raise ValueError(f"{OP}: attention_mask must have no padding with cu_seq_lens_q, got some")
        return Documents(cu_seqlens, packed=bool(cu_seqlens.shape[0] - 1 > batch) or batch > 1)
    if positions is None and mask is None:
        return Documents(torch.arange(batch + 1, device=tokens.device) * length, packed=False)
    read = torch.compiler.disable(_read_documents) if torch.compiler.is_compiling() else _read_documents
    documents: Documents | None = read(tokens, positions, mask)
    return documents


def _read_documents(tokens: Tensor, positions: Tensor | None, mask: Tensor | None) -> Documents | None:
    starts = find_starts(OP, (tokens.shape[0], tokens.shape[1]), positions, mask)
    if starts.has_holes:
        if starts.packed:
            raise ValueError(f"{OP}: attention_mask must pad packed documents only at their ends, got padding within")
        return None
    padding_mask = None if starts.real.all() else starts.real.to(tokens.device)
    return Documents(starts.cu_seqlens().to(tokens.device), starts.packed, padding_mask)


def _context_of(group: Any, tokens: Tensor, positions: Tensor | None, mask: Tensor | None) -> Context:
    gather = torch.compiler.disable(_gather_context) if torch.compiler.is_compiling() else _gather_context
    context: Context = gather(group, tokens, positions, mask)
    return context


def _gather_context(group: Any, tokens: Tensor, positions: Tensor | None, mask: Tensor | None) -> Context:
    """For a caller who has cut the row into consecutive shards. The ranks share what they got, so all raise alike."""
    shape = (1, tokens.shape[1])
    mask = torch.ones(shape, device="cpu") if mask is None else mask
    usable = positions is not None and tokens.shape[0] == 1 and positions.shape == mask.shape == shape
    shards: list[Any] = [None] * dist.get_world_size(group)
    own = torch.cat([positions.cpu(), mask.cpu().long()]) if positions is not None and usable else None
    dist.all_gather_object(shards, own, group)
    for rank, shard in enumerate(shards):
        if shard is None:
            raise ValueError(
                f"{OP}: a split model must get the result of shard_batch, or one row of tokens with its position_ids,"
                f" got neither on rank {rank}"
            )
    whole = torch.cat(shards, 1)
    starts = find_starts(OP, (1, whole.shape[1]), whole[:1], whole[1:])
    if starts.has_holes:
        raise ValueError(f"{OP}: attention_mask must pad split documents only at their ends, got padding within")
    return build_cp_context(starts.cu_seqlens(), group, shard_sizes=[shard.shape[1] for shard in shards])
