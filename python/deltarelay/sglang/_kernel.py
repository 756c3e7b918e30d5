"""The two recurrences behind SGLang's kernel interface. No method reads a tensor on the host."""

from __future__ import annotations

from typing import Any

from sglang.srt.layers.attention.linear.kernels.kernel_backend import LinearAttnKernelBase
from torch import Tensor

import deltarelay


class DeltarelayKernel(LinearAttnKernelBase):  # type: ignore[misc]
    """SGLang passes every kernel the keywords of all, so each method takes what it needs from `call`."""

    defers_prefill_gates = True
    extend_honors_slot_pitch = True
    only_snapshots = True
    supports_request_scratch = True
    supports_safe_gate_verify = True
    supports_strided_target_verify_qkv = True
    supports_track_state_snapshot = True

    def __init__(self, kda: bool, chunk_size: int) -> None:
        self.kda, self.chunk_size = kda, chunk_size

    def packed_decode(self, mixed_qkv: Tensor, a: Tensor, b: Tensor, **call: Any) -> Tensor:
        _, heads, value_size, key_size = call["ssm_states"].shape
        keys = (mixed_qkv.shape[1] - heads * value_size) // 2
        q, k, v = mixed_qkv[:, None].split([keys, keys, heads * value_size], 2)
        q, k, v = q.unflatten(2, (-1, key_size)), k.unflatten(2, (-1, key_size)), v.unflatten(2, (heads, value_size))
        return self._recur(q, k, v, a, b, call, scale=call["scale"]).transpose(0, 1)

    def decode(self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **call: Any) -> Tensor:
        return self._recur(q, k, v, a, b, call)

    def target_verify(self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **call: Any) -> Tensor:
        count, parents = len(call["query_start_loc"]) - 1, call["retrieve_parent_token"]
        drafts = {
            "draft_states": call["intermediate_states_buffer"],
            "draft_indices": call["intermediate_state_indices"][:count],
            "draft_parents": None if parents is None else parents[:count],
        }
        return self._recur(q, k, v, a, b, call, **drafts)

    def extend(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None, **call: Any) -> Any:
        if g is None or beta is None:
            keywords = self._keywords(v, call["a"], call["b"], call)
        else:
            keywords = self._keywords(v, g, beta, call) | {"use_beta_sigmoid_in_kernel": call.get("beta_is_raw", False)}
        if call.get("track_state") is not None:
            keywords["checkpoint_states"] = call["track_state"]
            keywords["checkpoint_offsets"] = call["track_chunk_idx"][: len(keywords["state_indices"])] * self.chunk_size
        op = deltarelay.chunk_kda if self.kda else deltarelay.chunk_gated_delta_rule
        output, _ = op(q, k, v, out=call.get("output"), **keywords)
        if not self.kda:
            return output, None, None
        return (output, None) if call.get("return_intermediate_states") else output

    def _recur(
        self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, call: dict[str, Any], **others: Any
    ) -> Tensor:
        op = deltarelay.fused_recurrent_kda if self.kda else deltarelay.fused_recurrent_gated_delta_rule
        return op(q, k, v, **self._keywords(v, a, b, call), **others)[0]

    def _keywords(self, v: Tensor, g: Tensor, beta: Tensor, call: dict[str, Any]) -> dict[str, Any]:
        pool, boundaries, heads = call["ssm_states"], call.get("query_start_loc"), v.shape[:3]
        return {
            "g": g.reshape(*heads, pool.shape[3]) if self.kda else g.reshape(heads),
            "beta": beta.reshape(heads),
            "A_log": call.get("A_log"),
            "dt_bias": call.get("dt_bias"),
            "lower_bound": call.get("lower_bound"),
            "use_gate_in_kernel": call.get("A_log") is not None,
            "use_beta_sigmoid_in_kernel": True,
            "use_qk_l2norm_in_kernel": True,
            "initial_state": pool,
            "state_v_first": True,
            "cu_seqlens": boundaries,
            "state_indices": call["cache_indices"][: len(v) if boundaries is None else len(boundaries) - 1],
        }
