"""The routers' auxiliary loss under a split. It multiplies two means over all tokens, so shards do not add up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def router_weight(model: Any) -> float:
    """Of the auxiliary loss in a language model's loss."""
    return getattr(model, "router_aux_loss_coef", getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0))


class Routers:
    """A keyword of one call, `cp_routers`, in which the decoder leaves its routers' logits. Some heads drop them."""

    logits: Sequence[Tensor] | None = None

    @staticmethod
    def are_read(model: Any, arguments: Mapping[str, Any]) -> bool:
        asked = arguments.get("output_router_logits")
        return bool(getattr(model.config.get_text_config(), "output_router_logits", False) if asked is None else asked)

    def shared(self, result: Any, model: Any, group: dist.ProcessGroup, mask: Tensor | None = None) -> Any:
        """`result`, with this rank's share of the whole batch's auxiliary loss in the place of its shard's own."""
        if not self.logits or result.get("aux_loss") is None:
            return result
        share = _share(self.logits, model.config.get_text_config().num_experts_per_tok, group, mask)
        changed = {"aux_loss": share}
        if result.get("loss") is not None:
            changed["loss"] = result.loss + router_weight(model) * (share - result.aux_loss).to(result.loss.device)
        return type(result)(**{**result, **changed})


def _share(logits: Sequence[Tensor], chosen: int, group: dist.ProcessGroup, mask: Tensor | None) -> Tensor:
    """The loss is E times the sum over the E experts of how often each is chosen, times its mean probability."""
    tokens, experts = logits[0].shape
    counted = logits[0].new_ones(tokens, dtype=torch.bool) if mask is None else mask.flatten().bool()
    choices, probability = (
        counted.new_zeros(experts, dtype=torch.int64),
        counted.new_zeros(experts, dtype=torch.float32),
    )
    for layer in logits:
        weights = layer.softmax(1)
        choices.index_add_(0, weights.topk(chosen).indices.flatten(), counted.long().repeat_interleave(chosen))
        probability = probability + (weights * counted[:, None]).sum(0, dtype=torch.float32)
    dist.all_reduce(choices, group=group)
    rows = choices.sum() / chosen
    return experts * (choices / rows * probability / rows).sum()
