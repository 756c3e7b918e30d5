"""Adds `--linear-attn-backend deltarelay`. With any other value the hooks pass their calls on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

RELEASE = "1.0"
NAME = "deltarelay"
_LINEAR = "sglang.srt.layers.attention.linear"


def register() -> None:
    """SGLang calls this in each of its processes, through the entry point `sglang.srt.plugins`."""
    import sglang

    if not sglang.__version__.startswith(f"{RELEASE}."):
        raise ValueError(f"deltarelay.sglang: SGLang must be release {RELEASE}, got {sglang.__version__}")
    from sglang.srt.arg_groups.choices import add_linear_attn_kernel_backend_choices
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    add_linear_attn_kernel_backend_choices([NAME])
    for backend in ("gdn_backend.GDNAttnBackend", "kda_backend.KDAAttnBackend"):
        HookRegistry.register(f"{_LINEAR}.{backend}._create_kernel_dispatcher", _create_dispatcher, HookType.AROUND)
    HookRegistry.register(f"{_LINEAR}.gdn_backend.use_track_state_snapshot", _takes_snapshots, HookType.AROUND)


def _create_dispatcher(stock: Callable[..., Any], backend: Any, choices: Any) -> Any:
    from sglang.srt.runtime_context import get_exec

    flags = get_exec().mamba
    phases = [
        phase
        for phase in ("decode", "prefill", "verify")
        if (getattr(flags, f"linear_attn_{phase}_backend") or flags.linear_attn_backend) == NAME
    ]
    if not phases:
        return stock(backend, choices)
    from ._dispatcher import create_dispatcher

    return create_dispatcher(stock, backend, choices, phases)


def _takes_snapshots(stock: Callable[[Any], bool], kernel: Any) -> bool:
    """Otherwise SGLang would ask for the state after every chunk."""
    return getattr(kernel, "only_snapshots", False) or stock(kernel)
