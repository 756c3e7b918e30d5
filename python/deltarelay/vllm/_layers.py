"""vLLM's layers, with deltarelay between their projections."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend

import deltarelay

from ._mixer import Mixer, Tokens

CHECKPOINT_ALIGNMENT = 64


class InvariantBackend(GDNAttentionBackend):  # type: ignore[misc]
    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


def _plain_weight(convolution: Any) -> Any:
    """On some CPUs vLLM reorders the weight for its own kernel, and keeps the plain one beside it."""
    return getattr(convolution, "_cpu_unpacked_conv_weight", convolution.weight[:, 0])


def _mixer(layer: Any, pools: Sequence[Tensor]) -> Mixer:
    """vLLM cuts a prompt wherever the batch is full, and only the recurrent kernel's bits ignore every cut."""
    activation, chunked, recurrent, options, norm = layer.ops()
    return Mixer(
        windows=pools[0] if is_conv_state_dim_first() else pools[0].mT,
        states=pools[1],
        convolution={"weight": _plain_weight(layer.conv1d), "bias": layer.conv1d.bias, "activation": activation},
        recurrence={"A_log": layer.A_log, "dt_bias": layer.dt_bias, **options},
        norm={"weight": norm.weight, "eps": norm.eps, "activation": norm.activation.replace("swish", "silu")},
        prefill_op=recurrent if layer.batch_invariant else chunked,
        decode_op=recurrent,
        fuses=activation in ("silu", "swish") and not layer.batch_invariant,
    )


def _step(layer: Any, tokens: Tokens) -> None:
    metadata = (get_forward_context().attn_metadata or {}).get(layer.prefix)
    if metadata is None:  # vLLM is measuring its memory.
        tokens.out.zero_()
    else:
        _mixer(layer, layer.kv_cache).step(tokens, metadata)


def _check_configuration(layer: Any) -> None:
    if layer.cache_config.use_replayssm:
        raise ValueError("deltarelay.vllm: use_replayssm must be off, got it on")
    dtype, device, types = layer.model_config.dtype, layer.A_log.device, layer.get_state_dtype()
    if device.type not in ("cpu", "cuda") or torch.version.hip:
        raise ValueError(f"deltarelay.vllm: the model must be on the CPU or an NVIDIA GPU, got {device}")
    if layer.batch_invariant and (types[0] not in (dtype, torch.float32) or types[1] != torch.float32):
        raise ValueError(
            "deltarelay.vllm: VLLM_BATCH_INVARIANT needs caches that round nothing, such as float32 ones,"
            f" got {types[0]} for the convolution and {types[1]} for the recurrence"
        )
    pools = [
        torch.zeros(1, *shape, dtype=each, device=device)
        for shape, each in zip(layer.get_state_shape(), types, strict=True)
    ]
    try:
        with torch.no_grad():
            _mixer(layer, pools).rehearse(dtype, layer.num_spec > 0, layer.get_cache_checkpoint_alignment() is not None)
    except (ValueError, TypeError) as error:
        raise ValueError(f"deltarelay.vllm: cannot serve {layer.prefix} on {device}, because {error}") from error


class _Layer:
    """It comes before one of vLLM's layers among the bases."""

    cache_config: Any

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self.requires_grid_checkpoint_alignment = False
        _check_configuration(self)
        init_logger("vllm.deltarelay").info_once("The recurrent layers run on deltarelay %s", deltarelay.__version__)

    def get_attn_backend(self) -> type:
        return InvariantBackend if self.batch_invariant else GDNAttentionBackend

    def get_cache_checkpoint_alignment(self) -> int | None:
        """Without one, the scheduler ends a step where it wants a state."""
        return CHECKPOINT_ALIGNMENT if self.cache_config.enable_prefix_caching and not self.batch_invariant else None


# The convolution's activation, the chunked and the recurrent op, their options, and the gated norm.
Ops = tuple[str, Callable[..., Any], Callable[..., Any], dict[str, Any], Any]


class QwenLayer(_Layer, QwenGatedDeltaNetAttention):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.enable_fused_gdn_spec_decode = not self.gqa_interleaved_layout  # vLLM then hands over the gate.
        self._forward_method = self.forward_cuda  # It reaches `_forward_core` on any device.

    def ops(self) -> Ops:
        options = {"allow_neg_eigval": self.beta_scale == 2}
        return (
            self.activation,
            deltarelay.chunk_gated_delta_rule,
            deltarelay.fused_recurrent_gated_delta_rule,
            options,
            self.norm,
        )

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        _step(self, Tokens(mixed_qkv, a, b, None, core_attn_out))

    def _forward_core_fused_norm_packed(self, mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor) -> None:
        values = core_attn_out.shape[1] * core_attn_out.shape[2]
        qkv, gate = mixed_qkvz.split([mixed_qkvz.shape[1] - values, values], 1)
        b, a = self.split_ba(ba)
        _step(self, Tokens(qkv, a, b, gate.unflatten(1, core_attn_out.shape[1:]), core_attn_out))


class KimiLayer(_Layer, KimiGatedDeltaNetAttention):  # type: ignore[misc]
    def ops(self) -> Ops:
        return (
            "silu",
            deltarelay.chunk_kda,
            deltarelay.fused_recurrent_kda,
            {"lower_bound": self.gate_lower_bound},
            self.o_norm,
        )

    @eager_break_during_capture
    def _forward(self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor) -> None:
        _step(self, Tokens(mixed_qkv, g1[0], beta[0], g2.view_as(core_attn_out[0]), core_attn_out[0]))


def replacement(stock: type) -> type:
    layers = {QwenGatedDeltaNetAttention: QwenLayer, KimiGatedDeltaNetAttention: KimiLayer}
    if stock not in layers:
        names = " or ".join(each.__name__ for each in layers)
        raise ValueError(f"deltarelay.vllm: the recurrent layers must be {names}, got {stock.__name__}")
    return layers[stock]
