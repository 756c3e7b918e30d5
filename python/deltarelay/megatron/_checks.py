"""Refuses the settings that the ops cannot honour."""

from __future__ import annotations

from typing import Any


def require(op: str, name: str, got: Any, *allowed: Any) -> None:
    if got not in allowed:
        raise ValueError(f"deltarelay.megatron.{op}: {name} must be {' or '.join(map(repr, allowed))}, got {got!r}")


def require_settings(op: str, config: Any, **allowed: Any) -> None:
    for name, value in allowed.items():
        require(op, name, getattr(config, name), value)


def require_none(op: str, **arguments: Any) -> None:
    for name, got in arguments.items():
        if got is not None:
            raise ValueError(f"deltarelay.megatron.{op}: {name} must be None, got a {type(got).__name__}")


def may_split(config: Any) -> bool:
    return bool(config.context_parallel_size > 1 or config.dynamic_context_parallel)


def check_common_settings(op: str, config: Any) -> None:
    require_settings(op, config, batch_invariant_mode=False)
    if may_split(config):  # A replay would keep the messages of the microbatch that was captured.
        require(op, "with context parallelism, cuda_graph_impl", config.cuda_graph_impl, "none")
