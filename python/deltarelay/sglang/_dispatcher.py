"""Puts deltarelay's kernel into one of SGLang's dispatchers, for the phases that chose it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.layers.attention.linear.kda_backend import KDAAttnBackend
from sglang.srt.layers.attention.linear.utils import LinearAttnBackends, LinearAttnKernelBackend
from sglang.srt.runtime_context import get_exec, get_spec
from torch import Tensor

from ._kernel import DeltarelayKernel


def create_dispatcher(stock: Callable[..., Any], backend: Any, choices: Any, phases: Sequence[str]) -> Any:
    kernel = DeltarelayKernel(isinstance(backend, KDAAttnBackend), backend.mamba_chunk_size)
    _check_configuration(kernel, backend.state_pool.mamba_cache.temporal, phases)
    kept = {phase: getattr(choices, phase) for phase in ("decode", "prefill", "verify")}
    dispatcher = stock(backend, LinearAttnBackends(**kept | dict.fromkeys(phases, LinearAttnKernelBackend.TRITON)))
    if "decode" in phases:
        dispatcher.decode_kernel = kernel
        dispatcher.supports_packed_decode = dispatcher.supports_packed_decode_safe_gate = True
    if "prefill" in phases:
        dispatcher.extend_kernel = kernel
    if "verify" in phases:
        dispatcher.verify_kernel = dispatcher.tree_verify_kernel = kernel
    return dispatcher


def _check_configuration(kernel: DeltarelayKernel, pools: Tensor, phases: Sequence[str]) -> None:
    """One token of padding goes through each kind of call, so that the library refuses now what it would later."""
    flags = get_exec().mamba
    for name in ("enable_linear_replayssm", "enable_linear_replayssm_spec"):
        if getattr(flags, name):
            raise ValueError(f"deltarelay.sglang: {name} must be off, got it on")
    if pools.device.type not in ("cpu", "cuda") or torch.version.hip:
        raise ValueError(f"deltarelay.sglang: the model must be on the CPU or an NVIDIA GPU, got {pools.device}")

    value_size, key_size = pools.shape[-2:]
    pool, boundaries = pools.new_zeros(1, 1, value_size, key_size), torch.arange(2, device=pools.device)
    k, v, beta = (pools.new_zeros(1, 1, 1, size, dtype=torch.float32) for size in (key_size, value_size, 1))
    tokens, zero = (k, k, v, k if kernel.kda else beta, beta), boundaries[:1]
    call = {
        "A_log": beta,
        "dt_bias": None,
        "ssm_states": pool,
        "cache_indices": zero - 1,
        "query_start_loc": boundaries,
    }

    def attempt(need: str, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        try:
            method(*arguments, **call, **keywords)
        except (ValueError, TypeError) as error:
            raise ValueError(f"deltarelay.sglang: cannot serve {need} on {pools.device}, because {error}") from error

    attempt("this model", kernel.decode, *tokens)
    if "prefill" in phases and flags.enable_mamba_extra_buffer:
        need = "prefix caching"
        attempt(need, kernel.extend, *tokens, track_state=torch.zeros_like(pool), track_chunk_idx=zero)
    if "verify" in phases and get_spec().speculative_algorithm is not None:
        attempt(
            "draft tokens",
            kernel.target_verify,
            **dict(zip("qkvab", tokens, strict=True)),
            intermediate_states_buffer=torch.zeros_like(pool[None]),
            intermediate_state_indices=zero,
            retrieve_parent_token=zero[None] if (get_spec().speculative_eagle_topk or 1) > 1 else None,
        )
