"""The `core_attention` of Megatron's self-attention and latent attention."""

from __future__ import annotations

from typing import Any

import torch
from megatron.core.packed_seq_params import resolve_cp_group
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor

from .._attention import varlen_attention
from ._checks import check_common_settings, require, require_none, require_settings
from ._documents import documents_of, is_packed

OP = "DotProductAttention"


class DotProductAttention(MegatronModule):  # type: ignore[misc]
    """Causal attention, packed or not, over the context-parallel group. `cp_comm_type` has no effect."""

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        k_channels: int | None = None,
        v_channels: int | None = None,
        cp_comm_type: str | None = None,
        *,
        pg_collection: Any,
    ) -> None:
        super().__init__(config)
        check_common_settings(OP, config)
        require(OP, "attention_type", attention_type, "self")
        require_settings(
            OP,
            config,
            softmax_type="vanilla",
            attn_logit_softcapping=None,
            qk_clip=False,
            log_max_attention_logit=False,
            fp8_dot_product_attention=False,
            fp8_multi_head_attention=False,
        )
        self.layer_number, self.attn_mask_type, self.pg_collection = layer_number, attn_mask_type, pg_collection
        self.attention_dropout = config.attention_dropout if attention_dropout is None else attention_dropout
        self.softmax_scale, self.v_channels = softmax_scale, v_channels
        self.window: tuple[int | None, None] = (None, None)
        if is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number):
            left, right = config.window_size
            require(OP, "window_size[1]", right, 0)
            self.window = (None if left == -1 else left, None)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """[T, B, heads, size] gives [T, B, heads * size]. Packed, the inputs and the result are [T, heads, size]."""
        packed = is_packed(packed_seq_params)
        require_none(OP, attention_mask=attention_mask, attention_bias=attention_bias)
        mask_name = (self.attn_mask_type if attn_mask_type is None else attn_mask_type).name
        require(OP, "attn_mask_type", mask_name, "causal", *["padding_causal"] * packed)
        require(OP, "the tokens of key", len(key), len(query))
        if self.training:
            require(OP, "in training, attention_dropout", self.attention_dropout, 0)
        if self.config.deterministic_mode:
            enabled = torch.are_deterministic_algorithms_enabled()
            require(OP, "with deterministic_mode, torch.use_deterministic_algorithms", enabled, True)

        # A model may turn context parallelism off in its configuration and share the groups of one that has it.
        group = self.pg_collection.cp if self.config.context_parallel_size > 1 else None
        group = resolve_cp_group(group, packed_seq_params)
        documents = documents_of(OP, self, packed_seq_params, group, self.config.attention_cp_layout, len(query))
        if self.v_channels is not None:  # Latent attention pads packed values to the size of the keys.
            value = value[..., : self.v_channels]
        # The rows of a batch become further heads, which needs no transpose and no other context.
        q, k, v = (x.flatten(1, -2) for x in (query, key, value))
        output = varlen_attention(
            q,
            k,
            v,
            documents.cu_seqlens,
            causal=True,
            window=self.window,
            scale=self.softmax_scale,
            cp_context=documents.cp_context,
        )
        assert isinstance(output, Tensor)
        return output if packed else output.reshape(*query.shape[:2], -1)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        state_dict.pop(f"{prefix}_extra_state", None)  # TransformerEngine's, for attention in FP8.
        super()._load_from_state_dict(state_dict, prefix, *others)
