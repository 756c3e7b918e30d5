"""The forward of a model's stack of layers: it finds the documents once, and hands them to every layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._context import Context, build_cp_context
from .._tracing import untraced
from ._cache import cache_among, has_history
from ._documents import (
    ATTENTION_TYPES,
    INDEXED_LAYER_TYPES,
    LAYER_TYPES,
    OP,
    Documents,
    find_starts,
    require_every_row,
    require_plain_mask,
    text_positions,
)
from ._forwards import Forward, reinstate_forwards
from ._layers import Slicing, sliced_decoder
from ._ngrams import KEYWORD as NGRAM_IDS
from ._ngrams import has_ngrams, ngram_ids


class Switch(NamedTuple):
    """Kept on a switched decoder."""

    group: dist.ProcessGroup | None
    low_memory: bool
    slice_tokens: int
    is_indexed: bool = False  # Whether its attention is sparse.

    @property
    def logit_tokens(self) -> int:
        """A token's logits take about twice the memory of its activations in a layer."""
        return -(-self.slice_tokens // 2)

    def __deepcopy__(self, memo: dict[int, Any]) -> Switch:
        """A copy of a model shares its group."""
        return self


def decoder_forward(
    stock: Forward,
    names: tuple[str, ...],
    decoder: Any,
    switch: Switch,
    replaced: Sequence[nn.Module],
    /,
    *given: Any,
    **arguments: Any,
) -> Any:
    """`names` are those of the stock forward's positional parameters."""
    reinstate_forwards(replaced)
    arguments.update(zip(names, given, strict=False))
    routers = arguments.pop("cp_routers", None)
    result = _forward(stock, decoder, switch, arguments)
    if routers is not None:
        routers.logits = result.get("router_logits")
    return result


def _forward(stock: Forward, decoder: Any, switch: Switch, arguments: dict[str, Any]) -> Any:
    group = switch.group
    context, cache, mask = arguments.pop("cp_context", None), cache_among(arguments), arguments.get("attention_mask")
    tokens = arguments.get("inputs_embeds") if arguments.get("input_ids") is None else arguments["input_ids"]
    positions, cu_seqlens = text_positions(arguments.get("position_ids")), arguments.get("cu_seq_lens_q")
    prepared = mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2)
    if tokens is None:
        return stock(**arguments)  # It says what is missing.
    _check_keywords(arguments, positions)

    documents: Documents | None
    if context is not None or (group is not None and cache is None):
        if prepared or cache is not None:
            raise ValueError(f"{OP}: a split call must have no cache and no prepared attention_mask, got one")
        if cu_seqlens is not None:
            raise ValueError(f"{OP}: cu_seq_lens_q must go through shard_batch for a split call, got it directly")
        context = _checked(context, arguments) or untraced(_gather_context, group, tokens, positions, mask)
        documents = Documents(context=context)
    elif cache is None:
        padding_mask = mask.get("linear_attention") if isinstance(mask, dict) else None if prepared else mask
        documents = _documents_of(tokens, positions, padding_mask, cu_seqlens)
    else:
        if cu_seqlens is not None and not untraced(_are_the_rows, cu_seqlens, tokens):
            raise _packed_with_cache()
        documents = None if prepared else _cached_documents(tokens, positions, mask, cache)

    if documents is None:
        return stock(**_for_stock_masks(switch, arguments))
    use_cache = arguments.get("use_cache")
    if use_cache is None:
        use_cache = decoder.config.use_cache and not decoder.training
    wants_cache = cache is not None or (use_cache and not documents.packed)
    if switch.is_indexed:
        if prepared and documents.packed:
            raise ValueError(
                f"{OP}: sparse attention on packed documents must have no prepared attention_mask, got one"
            )
        if prepared or wants_cache:  # Only transformers' own attention fills the indexer's cache.
            return stock(**_for_stock_masks(switch, arguments))
        if has_ngrams(decoder):
            arguments[NGRAM_IDS] = ngram_ids(decoder, documents, arguments)
    if switch.low_memory and not prepared and not wants_cache:
        slicing = untraced(Slicing, decoder, documents, tokens.shape[0] * tokens.shape[1], switch.slice_tokens)
        return untraced(sliced_decoder, decoder, stock, slicing, _masks(decoder, switch, slicing), arguments)
    if documents.packed or switch.is_indexed:
        arguments["use_cache"] = False
    arguments["attention_mask"] = masks = _masks(decoder, switch, documents)
    for kind in ATTENTION_TYPES if prepared else ():
        own: Any = mask.get(kind) if isinstance(mask, dict) else mask
        masks[kind] = documents if own is None and documents.packed else own
    return stock(**arguments)


def _for_stock_masks(switch: Switch, arguments: dict[str, Any]) -> dict[str, Any]:
    """Each row is one document. transformers multiplies by a mask's numbers, and an indexer's cache counts by them."""
    mask = arguments.get("attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 2:
        arguments["attention_mask"] = mask.bool().to(mask.dtype)
    if switch.is_indexed:  # With boundaries, its mask would be that of one row without a past.
        arguments.pop("cu_seq_lens_q", None)
    return arguments


def _masks(decoder: Any, switch: Switch, mask: Documents | Slicing) -> dict[str, Any]:
    """By layer type."""
    masks: dict[str, Any] = dict.fromkeys(INDEXED_LAYER_TYPES if switch.is_indexed else LAYER_TYPES, mask)
    return masks | {"linear_attention": None} if has_ngrams(decoder) else masks  # See `one_mask_forward`.


def _check_keywords(arguments: dict[str, Any], positions: Tensor | None) -> None:
    cu_seqlens = arguments.get("cu_seq_lens_q")
    if cu_seqlens is not None and not isinstance(cu_seqlens, Tensor):
        raise TypeError(f"{OP}: cu_seq_lens_q must be a tensor, got {type(cu_seqlens).__name__}")
    if arguments.get("seq_idx") is not None and positions is None and cu_seqlens is None:
        raise ValueError(f"{OP}: seq_idx must come with position_ids or cu_seq_lens_q, which replace it, got neither")
    if arguments.get("is_causal") is False:
        raise ValueError(f"{OP}: is_causal must be True, got False")


def _packed_with_cache() -> ValueError:
    return ValueError(f"{OP}: each row must be one document where a cache is passed, got packed documents")


def _are_the_rows(cu_seqlens: Tensor, tokens: Tensor) -> bool:
    return cu_seqlens.tolist() == [row * tokens.shape[1] for row in range(len(tokens) + 1)]


def _cached_documents(tokens: Tensor, positions: Tensor | None, mask: Tensor | None, cache: Any) -> Documents | None:
    """None after a cached prefix, which `mask` covers too."""
    length, continues = tokens.shape[1], has_history(cache)
    if continues and length > 1 and mask is not None and (mask > 1).any():
        raise _packed_with_cache()
    if continues and (length == 1 or positions is None):
        return None
    documents = _documents_of(tokens, positions, mask[:, -length:] if continues and mask is not None else mask, None)
    if documents is not None and documents.packed:
        raise _packed_with_cache()
    return None if continues else documents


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
        require_plain_mask(OP, mask)
        if cu_seqlens.is_cpu and not torch.compiler.is_compiling():
            require_every_row(OP, cu_seqlens, batch, length)
        return Documents(cu_seqlens, packed=bool(cu_seqlens.shape[0] - 1 > batch) or batch > 1)
    if positions is None and mask is None:
        return Documents(torch.arange(batch + 1, device=tokens.device) * length, packed=False)
    return untraced(_read_documents, tokens, positions, mask)


def _read_documents(tokens: Tensor, positions: Tensor | None, mask: Tensor | None) -> Documents | None:
    starts = find_starts(OP, (tokens.shape[0], tokens.shape[1]), positions, mask)
    if starts.has_holes:
        if starts.packed:
            raise ValueError(f"{OP}: attention_mask must pad packed documents only at their ends, got padding within")
        return None
    padding_mask = None if starts.real.all() else starts.real.to(tokens.device)
    return Documents(starts.cu_seqlens().to(tokens.device), starts.packed, padding_mask)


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
