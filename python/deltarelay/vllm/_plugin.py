"""Gives an engine that chose deltarelay its layers. Any other engine is left as it is."""

from __future__ import annotations

from functools import cache
from typing import Any

RELEASE = "0.35"


@cache
def register() -> None:
    """vLLM calls this in each of its processes, through the entry point `vllm.general_plugins`."""
    import vllm

    if vllm.__version__.startswith(f"{RELEASE}."):
        _offer_layers()
    else:
        _refuse_release(vllm.__version__)


def _is_chosen(config: Any) -> bool:
    options = getattr(config, "additional_config", None)
    chosen = options.get("deltarelay", False) if isinstance(options, dict) else False
    if not isinstance(chosen, bool):
        raise TypeError(f"deltarelay.vllm: additional_config['deltarelay'] must be true or false, got {chosen!r}")
    return chosen


def _offer_layers() -> None:
    """`register_oot` would replace the layers of every engine, and import them before CUDA may be started."""
    from vllm.config import get_current_vllm_config_or_none
    from vllm.model_executor.custom_op import PluggableLayer

    stock = PluggableLayer.__new__

    def new(cls: type, *arguments: Any, **keywords: Any) -> Any:
        is_recurrent = any(base.__name__ == "GatedDeltaNetAttention" for base in cls.__mro__)
        if is_recurrent and _is_chosen(get_current_vllm_config_or_none()):
            from ._layers import replacement

            cls = replacement(cls)
        return stock(cls, *arguments, **keywords)

    PluggableLayer.__new__ = staticmethod(new)


def _refuse_release(version: str) -> None:
    from vllm.config import VllmConfig

    stock = VllmConfig.__post_init__

    def post_init(config: Any) -> None:
        if _is_chosen(config):
            raise ValueError(f"deltarelay.vllm: vLLM must be release {RELEASE}, got {version}")
        stock(config)

    VllmConfig.__post_init__ = post_init
