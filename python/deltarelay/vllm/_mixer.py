"""One step of a layer's convolution, recurrence and gated norm, as vLLM's `GDNAttentionMetadata` describes it.

Only the metadata's numbers are read on the host, never its tensors, so a step can be captured in a CUDA graph.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import deltarelay

NULL_BLOCK = 0


class Tokens(NamedTuple):
    qkv: Tensor  # [T, D]
    g: Tensor  # [T, HV] or [T, HV, K]
    beta: Tensor  # [T, HV]
    gate: Tensor | None  # [T, HV, V], where the gated norm is ours too.
    out: Tensor  # [T, HV, V]

    def part(self, begin: int, end: int) -> Tokens:
        return Tokens._make(None if x is None else x[begin:end] for x in self)


class Mixer(NamedTuple):
    windows: Tensor  # [blocks, D, W - 1 + drafts]
    states: Tensor  # [blocks, HV, V, K]
    convolution: dict[str, Any]  # The keywords of the convolution, of the recurrence, and of the norm.
    recurrence: dict[str, Any]
    norm: dict[str, Any]
    prefill_op: Callable[..., Any]
    decode_op: Callable[..., Any]
    fuses: bool  # Whether a batch that only decodes takes `delta_mixer_step`, whose norm rounds otherwise.

    def step(self, tokens: Tokens, metadata: Any) -> None:
        tokens = tokens.part(0, metadata.num_actual_tokens)
        if tokens.gate is not None and (metadata.num_prefills > 0 or not self.fuses):
            self.step(tokens._replace(gate=None), metadata)
            tokens.out.copy_(deltarelay.gated_rms_norm(tokens.out, tokens.gate, **self.norm))
        elif metadata.spec_sequence_masks is None:
            self._without_drafts(tokens, metadata)
        elif metadata.num_prefills == 0:
            self._with_drafts(tokens, metadata)
        else:
            for rows, run in (
                (metadata.spec_token_indx, self._with_drafts),
                (metadata.non_spec_token_indx, self._without_drafts),
            ):
                out = tokens.out.new_empty(len(rows), *tokens.out.shape[1:])
                run(Tokens._make([*(x.index_select(0, rows) for x in tokens[:3]), None, out]), metadata)
                tokens.out.index_copy_(0, rows, out)

    def _with_drafts(self, tokens: Tokens, metadata: Any) -> None:
        blocks, accepted = metadata.spec_state_indices_tensor, metadata.num_accepted_tokens
        self.decode(tokens, metadata.spec_query_start_loc, blocks, num_accepted_tokens=accepted)

    def _without_drafts(self, tokens: Tokens, metadata: Any) -> None:
        """Decodes come before prefills."""
        boundaries, blocks = metadata.non_spec_query_start_loc, metadata.non_spec_state_indices_tensor
        if metadata.num_prefills == 0:
            return self.decode(tokens, None, blocks[: len(tokens.qkv)])
        count, cut = metadata.num_decodes, metadata.num_decode_tokens
        if count > 0:
            self.decode(tokens.part(0, cut), boundaries[: count + 1], blocks[:count])
        slots = {"has_initial_state": metadata.prefill_has_initial_state}
        if (checkpoint := metadata.checkpoint) is not None:
            slots["checkpoint_offsets"] = checkpoint.checkpoint_offsets[count:]
            slots["checkpoint_indices"] = checkpoint.state_indices[count:]
        prefills = tokens.part(cut, len(tokens.qkv))
        self.prefill(prefills, metadata.prefill_query_start_loc, metadata.prefill_state_indices, **slots)

    def decode(self, tokens: Tokens, boundaries: Tensor | None, blocks: Tensor, **slots: Any) -> None:
        """Without boundaries each token is a sequence. With drafts, the convolution rolls through the first block."""
        slots |= {"cu_seqlens": boundaries, "padding_slot": NULL_BLOCK}
        batch = Tokens._make(None if x is None else x.unsqueeze(1 if boundaries is None else 0) for x in tokens)
        if batch.gate is not None:
            return self._decode_at_once(batch, batch.gate, state_indices=blocks, **slots)
        first = blocks[:, 0] if blocks.dim() == 2 else blocks
        qkv, _ = deltarelay.causal_conv1d_update(
            batch.qkv, self.windows, state_indices=first, history_first=True, **self.convolution, **slots
        )
        self._recur(self.decode_op, qkv, batch, state_indices=blocks, **slots)

    def _decode_at_once(self, batch: Tokens, gate: Tensor, **slots: Any) -> None:
        deltarelay.delta_mixer_step(
            batch.qkv,
            batch.g,
            batch.beta,
            gate,
            conv_weight=self.convolution["weight"],
            conv_bias=self.convolution["bias"],
            norm_weight=self.norm["weight"],
            eps=self.norm["eps"],
            activation=self.norm["activation"],
            key_heads=self._key_channels() // self.states.shape[3],
            initial_state=self.states,
            initial_conv_state=self.windows,
            state_v_first=True,
            history_first=True,
            out=batch.out,
            **self.recurrence,
            **slots,
        )

    def _key_channels(self) -> int:
        return (self.windows.shape[1] - self.states.shape[1] * self.states.shape[2]) // 2

    def prefill(self, tokens: Tokens, boundaries: Tensor, blocks: Tensor, **slots: Any) -> None:
        slots |= {"cu_seqlens": boundaries, "state_indices": blocks, "padding_slot": NULL_BLOCK}
        qkv, _ = deltarelay.causal_conv1d(
            tokens.qkv[None], initial_state=self.windows, history_first=True, **self.convolution, **slots
        )
        self._recur(self.prefill_op, qkv, Tokens._make(None if x is None else x[None] for x in tokens), **slots)

    def _recur(self, op: Callable[..., Any], qkv: Tensor, batch: Tokens, **slots: Any) -> None:
        _, heads, value_size, key_size = self.states.shape
        keys = self._key_channels()
        q, k, v = qkv.split([keys, keys, heads * value_size], 2)
        op(
            q.unflatten(2, (-1, key_size)),
            k.unflatten(2, (-1, key_size)),
            v.unflatten(2, (heads, value_size)),
            g=batch.g,
            beta=batch.beta,
            initial_state=self.states,
            state_v_first=True,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            out=batch.out,
            **self.recurrence,
            **slots,
        )

    def rehearse(self, dtype: torch.dtype, drafts: bool, checkpoints: bool) -> None:
        """One token of padding through each kind of call, so that the library refuses now what it would later."""
        _, heads, value_size, _ = self.states.shape
        gate = self.recurrence["dt_bias"].view(heads, -1).squeeze(1).shape
        shapes = self.windows.shape[1:2], gate, (heads,), (heads, value_size), (heads, value_size)
        tokens = Tokens._make(self.states.new_zeros(1, *shape, dtype=dtype) for shape in shapes)
        boundaries = torch.arange(2, device=self.states.device)
        null, one = boundaries[:1], boundaries[1:]
        for each in (tokens._replace(gate=None), tokens)[: 1 + self.fuses]:
            self.decode(each, None, null)
            if drafts:
                self.decode(each, boundaries, null[None], num_accepted_tokens=one)
        slots = {"checkpoint_offsets": one, "checkpoint_indices": null} if checkpoints else {}
        self.prefill(tokens, boundaries, null, **slots)
