"""Makes deltarelay the back end of the installed FLA, and switches it back."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

from . import _context, _convolution, _cpu_models, _delta_rule, _gates, _modules, _norms
from ._redirect import assign, redirect, redirect_on_cpu

_EVERYWHERE: dict[str, Callable[..., Any]] = {
    "fla.ops.gated_delta_rule:chunk_gated_delta_rule": _delta_rule.chunk_gated_delta_rule,
    "fla.ops.gated_delta_rule:fused_recurrent_gated_delta_rule": _delta_rule.fused_recurrent_gated_delta_rule,
    "fla.ops.kda:chunk_kda": _delta_rule.chunk_kda,
    "fla.ops.kda:fused_recurrent_kda": _delta_rule.fused_recurrent_kda,
    "fla.ops.cp:build_cp_context": _context.build_cp_context,
    "fla.modules.causal_conv1d:causal_conv1d": _convolution.causal_conv1d,
    "fla.modules.causal_conv1d:causal_conv1d_update": _convolution.causal_conv1d_update,
    "fla.modules:ShortConvolution.forward": _modules.ShortConvolution.forward,
    "fla.modules:ShortConvolution.step": _modules.ShortConvolution.step,
    "fla.modules.norm.fused_norm_gate:rms_norm_gated": _norms.rms_norm_gated,
}
# We have no kernels for these, so on a GPU FLA's are the faster ones.
_ON_CPU: dict[str, Callable[..., Any]] = {
    "fla.ops.gated_delta_rule:fused_gdn_gate": _gates.fused_gdn_gate,
    "fla.ops.kda:fused_kda_gate": _gates.fused_kda_gate,
    "fla.modules.norm.l2norm:l2norm": _norms.l2norm,
    "fla.modules.norm.layernorm:rms_norm": _cpu_models.rms_norm,
    "fla.modules:GatedMLP.forward": _cpu_models.gated_mlp_forward,
    "fla.modules:FusedCrossEntropyLoss.forward": _cpu_models.cross_entropy_forward,
    "fla.modules:FusedLinearCrossEntropyLoss.forward": _cpu_models.linear_cross_entropy_forward,
}
_MOVED_MODULES = {"convolution": "causal_conv1d", "fused_norm_gate": "norm.fused_norm_gate", "l2norm": "norm.l2norm"}

_OLDEST_RELEASE, _TOO_NEW = (0, 6, 2), (0, 7)
_UNDO = ExitStack()


def enable() -> None:
    """Makes FLA's GDN, KDA, convolution, gated norm and context call deltarelay, in this process.

    That includes functions that were imported earlier, and models that were built earlier.
    """
    version = import_module("fla").__version__
    if not _OLDEST_RELEASE <= tuple(map(int, re.findall(r"\d+", version)[:3])) < _TOO_NEW:
        raise ValueError(f"enable: fla must be a release from 0.6.2 and before 0.7, got {version}")
    disable()
    with ExitStack() as undo:
        for name, target in _EVERYWHERE.items():
            redirect(undo, resolve_name(name), target)
        for name, target in _ON_CPU.items():
            redirect_on_cpu(undo, resolve_name(name), target)
        _add_older_names(undo)
        _UNDO.push(undo.pop_all())


def disable() -> None:
    """Undoes `enable`."""
    _UNDO.close()


def _add_older_names(undo: ExitStack) -> None:
    """verl, ms-swift and Megatron-Core import these, and FLA 0.6 has moved or renamed them."""
    for old, new in _MOVED_MODULES.items():
        module = import_module(f"fla.modules.{new}")
        assign(undo, sys.modules, f"fla.modules.{old}", module)
        assign(undo, vars(import_module("fla.modules")), old, module)
    comm = import_module("fla.ops.cp.comm")
    assign(undo, vars(comm), "conv_cp_send_recv_fwd", comm.send_recv)
    assign(undo, vars(comm), "conv_cp_send_recv_bwd", partial(comm.send_recv, reverse=True))
