"""A recurrent layer's states in transformers' cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._convolution import causal_conv1d, causal_conv1d_update

Recurrence = Callable[..., tuple[Tensor, Any]]


def cache_among(arguments: dict[str, Any]) -> Any:
    """Its name depends on the layer and the release."""
    for name in ("cache", "cache_params", "past_key_values"):
        if arguments.get(name) is not None:
            return arguments[name]
    return None


def has_history(cache: Any) -> bool:
    if not hasattr(cache, "layers"):
        raise ValueError(f"deltarelay.hf: the cache must keep its states by layer, got {type(cache).__name__}")
    for layer in cache.layers:
        if hasattr(layer, "has_previous_state"):
            return bool(layer.has_previous_state[0])
    return bool(cache.get_seq_length() > 0)


class LayerCache:
    def __init__(self, cache: Any, index: int, tokens: int) -> None:
        self._cache, self._index, self._layer = cache, index, cache.layers[index]
        self._continues = self._layer.has_previous_state[0]
        self._decodes = self._continues and tokens == 1
        self._in_place = self._decodes and not self._layer.record_past and not torch.is_grad_enabled()

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._in_place:
            if hasattr(self._cache, "increase_count"):
                self._cache.increase_count(self._index, 0)
            return causal_conv1d_update(x, self._layer.conv_states[0], None, weight, bias, "silu")[0]
        with_earlier = self._cache.update_conv_state(x.mT, self._index, conv_kernel_size=weight.shape[1]).mT
        return causal_conv1d(with_earlier, weight, bias, activation="silu")[0][:, -x.shape[1] :]

    def recur(self, chunked: Recurrence, stepped: Recurrence, inputs: dict[str, Tensor]) -> Tensor:
        """`inputs` are the tensors of tokens, by keyword."""
        batch, tokens = inputs["v"].shape[:2]
        state = self._layer.recurrent_states[0] if self._continues else None
        if state is not None and self._in_place and state.dtype == torch.float32:
            return stepped(**inputs, initial_state=state, state_indices=torch.arange(batch, device=state.device))[0]
        if state is not None:  # The cache overwrites its own, which a backward needs.
            state = state.to(torch.float32, copy=torch.is_grad_enabled())
        op = stepped if self._decodes else chunked
        drafts = 0 if self._decodes else min(tokens, self._states_to_keep())
        if drafts == 0:
            output, states = op(**inputs, initial_state=state, output_final_state=True)
        else:
            output, states = _with_drafts(chunked, stepped, inputs, state, drafts)
        self._cache.update_recurrent_state(states, self._index)
        return output

    def _states_to_keep(self) -> int:
        """Assisted generation rolls the cache back by up to so many tokens."""
        keeps = hasattr(self._cache, "get_recurrent_states_to_keep")
        return int(self._cache.get_recurrent_states_to_keep(self._index)) if keeps else 0


def _with_drafts(
    chunked: Recurrence, stepped: Recurrence, inputs: dict[str, Tensor], state: Tensor | None, drafts: int
) -> tuple[Tensor, list[Tensor]]:
    """Also returns the state after each of the last `drafts` tokens, and the one before them if that is new."""
    batch, tokens = inputs["v"].shape[:2]
    settled = {name: x[:, : tokens - drafts] for name, x in inputs.items()}
    output, before = chunked(**settled, initial_state=state, output_final_state=True)
    pool = before.new_empty((drafts, *before.shape))
    pool[0] = before
    slots = torch.arange(drafts * batch, device=pool.device).view(drafts, batch).T
    last = {name: x[:, tokens - drafts :] for name, x in inputs.items()}
    output = torch.cat([output, stepped(**last, initial_state=pool.flatten(0, 1), state_indices=slots)[0]], 1)
    return output, [before, *pool] if tokens > drafts else list(pool)
