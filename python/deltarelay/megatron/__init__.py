"""Runs Megatron-Core's GDN, KDA and attention on deltarelay. Importing this does not import Megatron."""

import typing as _typing

from . import _release
from ._specs import convert_spec

if _typing.TYPE_CHECKING:
    from ._attention import DotProductAttention
    from ._recurrence import GatedDeltaNet, KimiDeltaAttention

__all__ = ["DotProductAttention", "GatedDeltaNet", "KimiDeltaAttention", "convert_spec"]


def __getattr__(name: str) -> _typing.Any:
    """The classes derive from Megatron's, so they exist from their first use."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _release.check_release()
    from . import _attention, _recurrence

    return getattr(_attention if name == "DotProductAttention" else _recurrence, name)
